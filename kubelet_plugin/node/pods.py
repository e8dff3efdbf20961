"""What the plugin keeps of the pods on its node: those with claims, and MPS daemons that failed."""

from dataclasses import dataclass

from dra_driver.kube.client import Json
from dra_driver.kube.events import Subject
from dra_driver.names import DAEMON_LABEL

# The claim that the scheduler makes for `nvidia.com/gpu` in a pod's limits.
_EXTENDED = "extendedResourceClaimStatus"


@dataclass(frozen=True)
class ClaimUse:
    claim_name: str
    request: str | None  # None: every request


@dataclass(frozen=True)
class ContainerView:
    name: str
    uses: tuple[ClaimUse, ...]
    user: int | None = None  # None: the image's
    shm_volume: str | None = None
    runs_alone: bool = False  # an init container that ends before the others start


@dataclass(frozen=True)
class PodView:
    subject: Subject
    containers: tuple[ContainerView, ...] = ()
    failed_daemon: bool = False


def trim_pod(pod: Json, own_namespace: str) -> PodView | None:
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    subject = Subject("Pod", metadata["name"], metadata["uid"], metadata["namespace"])
    is_daemon = subject.namespace == own_namespace and DAEMON_LABEL in metadata.get("labels", ())
    if is_daemon and status.get("phase") == "Failed":
        return PodView(subject, failed_daemon=True)
    has_claims = "resourceClaims" in spec or _EXTENDED in status
    if status.get("phase") in ("Succeeded", "Failed") or not has_claims:
        return None
    claim_names = {
        entry["name"]: entry["resourceClaimName"]
        for entry in (*spec.get("resourceClaims", ()), *status.get("resourceClaimStatuses", ()))
        if "resourceClaimName" in entry
    }
    containers = (
        _container(pod, container, claim_names, runs_alone=field == "initContainers")
        for field in ("initContainers", "containers")
        for container in spec.get(field, ())
    )
    return PodView(subject, tuple(container for container in containers if container.uses))


def _container(
    pod: Json, container: Json, claim_names: dict[str, str], *, runs_alone: bool
) -> ContainerView:
    contexts = (container.get("securityContext", {}), pod["spec"].get("securityContext", {}))
    users = [context["runAsUser"] for context in contexts if "runAsUser" in context]
    users += [
        status["user"]["linux"]["uid"]
        for status in pod.get("status", {}).get("containerStatuses", ())
        if status["name"] == container["name"] and "linux" in status.get("user", ())
    ]
    shm_volumes = (
        mount["name"]
        for mount in container.get("volumeMounts", ())
        if mount["mountPath"].rstrip("/") == "/dev/shm"
    )
    uses = [
        ClaimUse(claim_names[use["name"]], use.get("request"))
        for use in container.get("resources", {}).get("claims", ())
        if use["name"] in claim_names
    ]
    extended = pod.get("status", {}).get(_EXTENDED) or {}
    uses += [
        ClaimUse(extended["resourceClaimName"], mapping["requestName"])
        for mapping in extended.get("requestMappings", ())
        if mapping["containerName"] == container["name"]
    ]
    return ContainerView(
        name=container["name"],
        uses=tuple(uses),
        user=next(iter(users), None),
        shm_volume=next(shm_volumes, None),
        runs_alone=runs_alone and container.get("restartPolicy") != "Always",
    )
