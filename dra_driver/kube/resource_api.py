"""Which version of resource.k8s.io to speak."""

from dra_driver.kube import errors
from dra_driver.kube.client import Json, KubeClient
from dra_driver.kube.resources import Resource

GROUP = "resource.k8s.io"
VERSIONS = ("v1", "v1beta2", "v1beta1")


class ResourceApi:
    """The newest version that the cluster serves, asked for at first use and at `refresh`."""

    def __init__(self, client: KubeClient) -> None:
        self._client = client
        self._version: str | None = None

    def refresh(self, deadline: float | None = None) -> str:
        try:
            group = self._client.request("GET", f"/apis/{GROUP}", deadline=deadline)
        except errors.NotServed:
            group = {}
        served = {entry["version"] for entry in group.get("versions", ())}
        for version in VERSIONS:
            if version in served:
                self._version = version
                return version
        raise errors.NotServed(
            f"the cluster serves none of {GROUP} {', '.join(VERSIONS)}: "
            "enable the DRA API, or use Kubernetes 1.34 or later"
        )

    def version(self, deadline: float | None = None) -> str:
        return self._version or self.refresh(deadline)

    def slices(self) -> Resource:
        return Resource(f"{GROUP}/{self.version()}", "resourceslices")

    def claims(self, deadline: float | None = None) -> Resource:
        return Resource(f"{GROUP}/{self.version(deadline)}", "resourceclaims")

    def find_claim(self, namespace: str, name: str, deadline: float | None = None) -> Json | None:
        """None only where the server says that the claim does not exist."""
        try:
            return self._client.find(self.claims(deadline), name, namespace, deadline=deadline)
        except errors.NotServed:  # an upgrade of the control plane dropped our version
            self.refresh(deadline)
            return self._client.find(self.claims(deadline), name, namespace, deadline=deadline)
