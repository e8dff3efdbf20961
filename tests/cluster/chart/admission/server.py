import json

from tests.rig.cluster.api import ApiError
from tests.rig.cluster.cluster import CHART, DRIVER_NAMESPACE, RELEASE
from tests.rig.cluster.manifests import converted

NVIDIAS_NAMESPACE = "nvidia"


class Server:
    def __init__(self, plane):
        self.plane, self.api = plane, plane.api
        for name in (DRIVER_NAMESPACE, NVIDIAS_NAMESPACE, "default"):
            plane.create_namespace(name, privileged=True)
        self._values = None
        self.install()

    def install(self, **values):
        """The API server takes a moment more to enforce a policy."""
        # With no controller manager, a quota never gets a status, and then admits no pod.
        values = {"resourceQuota": {"enabled": False}} | values
        if values == self._values:
            return
        self._values = values
        arguments = ("--install", "--reset-values", RELEASE, CHART, "--values=-")
        self.plane.helm("upgrade", *arguments, "-n", DRIVER_NAMESPACE, input=json.dumps(values))

    def roll_back(self):
        self._values = None
        self.plane.helm("rollback", RELEASE, "-n", DRIVER_NAMESPACE)

    def converted(self, manifest):
        return converted(manifest, self.api.api_version("resourceclaims"))

    def refusal(self, method, manifest, *, api=None, subresource=""):
        """Why a dry run of the request is refused, or an empty string."""
        meta = manifest["metadata"]
        name = None if method == "POST" else meta["name"] + subresource
        path = self.api.path(manifest["kind"], name, meta.get("namespace", "default"))
        body = {"dryRun": ["All"]} if method == "DELETE" else self.converted(manifest)
        try:
            (api or self.api).request(method, path, body, query={"dryRun": "All"})
        except ApiError as error:
            return str(error)
        return ""
