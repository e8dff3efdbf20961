"""A small JSON client of the API server, apart from the product's so that it can judge that one."""

import json

import urllib3

_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"


class ApiError(Exception):
    """The server refused a request; or, with status 0, did not answer."""

    def __init__(self, status, message):
        self.status = status
        super().__init__(message)


class Api:
    """Resources go by their plural ("pods") or kind ("Pod"), in the version the server prefers."""

    def __init__(self, url, ca_file, token):
        self._url = url
        self._token = token
        self._pool = urllib3.PoolManager(ca_certs=str(ca_file), retries=False, maxsize=16)
        self._resources = {}

    def request(self, method, path, body=None, *, query=None, headers=None, stream=False):
        """Return the decoded answer, or with `stream` the open response."""
        try:
            response = self._pool.request_encode_url(
                method,
                self._url + path,
                fields={key: value for key, value in (query or {}).items() if value},
                body=None if body is None else _as_kubectl_sends(body),
                headers={
                    "Authorization": f"Bearer {self._token}",
                    "Content-Type": "application/json",
                    **(headers or {}),
                },
                timeout=urllib3.Timeout(connect=10, read=None if stream else 30),
                preload_content=not stream,
            )
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(0, str(error)) from error
        if stream and response.status == 200:
            return response
        is_json = response.headers.get("Content-Type", "").startswith("application/json")
        answer = json.loads(response.data) if is_json else response.data.decode()
        if response.status >= 400:
            raise ApiError(response.status, answer.get("message") if is_json else answer)
        return answer

    def path(self, resource, name=None, namespace=None):
        """The URL path. Without `namespace`, a name is in "default" and a list covers them all."""
        group_version, plural, namespaced = self._lookup(resource)
        namespace = namespace or (name and "default")
        parts = [_prefix(group_version)]
        parts += ["namespaces", namespace] if namespaced and namespace else []
        return "/".join([*parts, plural, *([name] if name else [])])

    def api_version(self, resource):
        return self._lookup(resource)[0]

    def get(self, resource, name, namespace=None):
        """The object, or None if there is none. `name` may end in a subresource."""
        return self._unless_missing("GET", self.path(resource, name, namespace))

    def list(self, resource, namespace=None, *, labels=None, fields=None):
        query = {"labelSelector": labels, "fieldSelector": fields}
        return self.request("GET", self.path(resource, None, namespace), query=query)["items"]

    def create(self, manifest, namespace=None):
        _, plural, namespaced = self._lookup(manifest["kind"])
        namespace = namespace or manifest["metadata"].get("namespace", "default")
        scope = f"/namespaces/{namespace}" if namespaced else ""
        path = f"{_prefix(manifest['apiVersion'])}{scope}/{plural}"
        return self.request("POST", path, manifest, query={"fieldValidation": "Strict"})

    def patch(self, resource, name, changes, namespace=None):
        """Send a JSON merge patch. `name` may end in a subresource, as in "node-a/status"."""
        headers = {"Content-Type": "application/merge-patch+json"}
        return self.request("PATCH", self.path(resource, name, namespace), changes, headers=headers)

    def delete(self, resource, name=None, namespace=None, **options):
        """Delete an object if it exists, or with no name all of them. Takes DeleteOptions."""
        options = {"propagationPolicy": "Background", **options}
        return self._unless_missing("DELETE", self.path(resource, name, namespace), options)

    def forget_discovery(self):
        self._resources = {}

    def close(self):
        self._pool.clear()

    def _unless_missing(self, method, path, body=None):
        try:
            return self.request(method, path, body)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def _lookup(self, resource):
        if found := self._resources.get(resource):
            return found
        self._resources = resources = self._discover()
        if resource not in resources:
            raise ApiError(404, f"the server has no resource {resource}")
        return resources[resource]

    def _discover(self):
        resources = {}
        for root in ("/api", "/apis"):
            for group in self.request("GET", root, headers={"Accept": _DISCOVERY})["items"]:
                for version in group.get("versions", ()):
                    name = f"{group['metadata'].get('name', '')}/{version['version']}".lstrip("/")
                    for each in version.get("resources", ()):
                        entry = (name, each["resource"], each["scope"] == "Namespaced")
                        resources.setdefault(each["resource"], entry)
                        resources.setdefault(each.get("responseKind", {}).get("kind"), entry)
        return resources


def _as_kubectl_sends(body):
    """The server stores opaque parameters byte for byte."""
    plain = json.loads(json.dumps(body, default=str))
    return json.dumps(plain, sort_keys=True, separators=(",", ":"))


def _prefix(group_version):
    return f"/apis/{group_version}" if "/" in group_version else f"/api/{group_version}"
