"""Why a daemon is not ready, from its supervisor's status, its Deployment and its pods."""

from dataclasses import dataclass

from dra_driver.kube.client import Json
from dra_driver.problems import Problem
from dra_driver.supervisor.status import DaemonStatus
from kubelet_plugin.reasons import DaemonPodReason

_IMAGE_STATES = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
_STARTING_STATES = {None, "ContainerCreating", "PodInitializing"}


@dataclass(frozen=True)
class Diagnosis:
    problem: Problem
    # A failed prepare costs the user a minute, so a problem that may pass gets time to.
    patience_seconds: float = float("inf")


def diagnose(
    name: str, namespace: str, status: DaemonStatus, deployment: Json | None, pods: list[Json]
) -> Diagnosis:
    if status.problem and not status.running:
        return Diagnosis(status.problem, 1)
    for condition in (deployment or {}).get("status", {}).get("conditions", ()):
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
            return Diagnosis(refusal(namespace, condition.get("message", "")), 4)
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"], reverse=True):
        leaving = "deletionTimestamp" in pod["metadata"]
        if not leaving and (found := _of_pod(pod, look(name, namespace))):
            return found
    return Diagnosis(status.problem or still_starting(name, namespace))


def look(name: str, namespace: str) -> str:
    return f"see `kubectl -n {namespace} describe pod {name}`"


def still_starting(name: str, namespace: str) -> Problem:
    return Problem(
        DaemonPodReason.NOT_READY,
        "the MPS daemon's pod is still starting",
        f"the kubelet tries again by itself; if this lasts, {look(name, namespace)}",
    )


def refusal(namespace: str, message: str) -> Problem:
    if "PodSecurity" in message:
        remedy = f"label the namespace {namespace} pod-security.kubernetes.io/enforce=privileged"
    elif "quota" in message:
        remedy = f"make room for it in the ResourceQuotas of the namespace {namespace}"
    else:
        remedy = f"allow privileged pods with hostPID in the namespace {namespace}"
    return Problem(
        DaemonPodReason.REFUSED, f"the cluster refuses the MPS daemon's pod: {message}", remedy
    )


def _of_pod(pod: Json, where: str) -> Diagnosis | None:
    status = pod.get("status", {})
    if status.get("phase") == "Failed":
        message = f"the kubelet ended the MPS daemon's pod: {_words(status)}"
        return Diagnosis(Problem(DaemonPodReason.CRASHED, message, where), 15)
    for condition in status.get("conditions", ()):
        if condition.get("reason") == "Unschedulable":
            message = f"the MPS daemon's pod does not fit on its node: {condition.get('message')}"
            remedy = "make room for one more pod on the node"
            return Diagnosis(Problem(DaemonPodReason.UNSCHEDULABLE, message, remedy), 30)
    for container in status.get("containerStatuses", ()):
        state = container.get("state", {})
        waiting = state.get("waiting", {})
        if waiting.get("reason") in _IMAGE_STATES:
            image = pod["spec"]["containers"][0]["image"]
            message = f"the MPS daemon's image {image} cannot be pulled: {_words(waiting)}"
            remedy = "check the Helm values image and imagePullSecrets"
            return Diagnosis(Problem(DaemonPodReason.IMAGE, message, remedy), 12)
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
        if ended and "running" not in state:
            message = f"the MPS daemon's pod exited with {ended.get('exitCode')}: {_words(ended)}"
            return Diagnosis(Problem(DaemonPodReason.CRASHED, message, where), 12)
        if waiting.get("reason") not in _STARTING_STATES:
            message = f"the MPS daemon's container cannot start: {_words(waiting)}"
            return Diagnosis(Problem(DaemonPodReason.CRASHED, message, where), 12)
    return None


def _words(state: Json) -> str:
    text = " ".join(f"{state.get('reason', '')} {state.get('message', '')}".split())
    return text[-400:].rstrip(".")
