"""Tell pods that are on their way from pods that are stuck."""

import time

from tests.rig.demo.console import DemoError

# The node's verdicts are final. These come from the control plane, and may pass: a claim is yet
# to be made from its template, a quota to be counted, or another pod to finish.
_PASSING = ("FailedScheduling", "FailedCreate", "FailedResourceClaimCreation")
_FINAL = ("FailedPrepareDynamicResources", "FailedMount", "Failed", "Unhealthy")
_PATIENCE_SECONDS = 6


class Progress:
    def __init__(self, cluster, list_pods):
        self.pods = []
        self._cluster, self._list_pods = cluster, list_pods
        self._born = self._changed = time.monotonic()
        self._state = None

    @property
    def is_young(self):
        return time.monotonic() - self._born < 30

    def check(self, ignored=()):
        """Refresh `pods`, and raise DemoError with the cluster's own words if one is stuck."""
        self.pods = self._list_pods()
        state = [(each["metadata"]["uid"], each["status"]["phase"]) for each in self.pods]
        if state != self._state:
            self._state, self._changed = state, time.monotonic()
        for pod in self.pods:
            self._check_containers(pod)
        bound = {each["metadata"]["uid"] for each in self.pods if "nodeName" in each["spec"]}
        is_quiet = time.monotonic() - self._changed > _PATIENCE_SECONDS
        is_quiet &= not any(
            each["status"]["phase"] == "Pending" and "nodeName" in each["spec"]
            for each in self.pods
        )
        events = self._cluster.api.list("events", fields="type=Warning")
        for event in reversed(events):
            subject, reason = event["involvedObject"], event["reason"]
            if reason in ignored or "is not registered" in event["message"]:
                continue
            is_lasting = is_quiet and reason in _PASSING and subject.get("uid") not in bound
            if reason in _FINAL or (is_lasting and not self._has_pods(subject)):
                name = f"{subject['kind'].lower()} {subject['name']}"
                words = f"{reason}: {event['message']}".removeprefix("Failed: ")
                raise DemoError(f"{name}: {words}{_hint(words)}")

    def _has_pods(self, owner):
        owners = [each for pod in self._cluster.api.list("pods") for each in _owners(pod)]
        return owner.get("uid") in owners

    def _check_containers(self, pod):
        meta, status = pod["metadata"], pod["status"]
        for each in (
            *status.get("initContainerStatuses", ()),
            *status.get("containerStatuses", ()),
        ):
            ended = each["state"].get("terminated") or each["lastState"].get("terminated")
            if ended and ended["exitCode"]:
                log = self._cluster.logs(meta["name"], each["name"], meta["namespace"])
                words = "\n".join((ended.get("message") or log).splitlines()[-15:])
                raise DemoError(
                    f"container {each['name']} of pod {meta['name']} exited with status "
                    f"{ended['exitCode']}:\n{words}{_hint(words)}"
                )


def _owners(pod):
    return [each["uid"] for each in pod["metadata"].get("ownerReferences", ())]


def _hint(message):
    if "Insufficient nvidia.com/" in message:
        return "\nThat is a device plugin's resource. With DRA, a pod asks through a ResourceClaim."
    if "untolerated taint" in message:
        return "\nGKE taints its GPU nodes: tolerate nvidia.com/gpu, or set ROOT=talos-1.13."
    if "No such file or directory" in message and "exec " in message:
        return "\nContainers run on this machine's files, not on their image's."
    return ""
