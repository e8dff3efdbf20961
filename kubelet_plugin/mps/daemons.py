"""Starting, awaiting and removing MPS daemons. The caller holds the daemon's lock."""

import time
from contextlib import suppress

from dra_driver import names
from dra_driver.kube import errors
from dra_driver.kube.client import Json, KubeClient
from dra_driver.kube.resources import DEPLOYMENTS, DISRUPTION_BUDGETS, PODS, REPLICA_SETS, Resource
from dra_driver.node_state.mps_folders import MpsFolders
from dra_driver.problems import ProblemError
from dra_driver.supervisor.marks import READY, is_held
from dra_driver.supervisor.status import DaemonStatus, read_status
from kubelet_plugin.claims.calls import Call
from kubelet_plugin.mps.diagnosis import Diagnosis, diagnose, look, refusal, still_starting
from kubelet_plugin.mps.manifests import (
    HASH_ANNOTATION,
    DaemonRecord,
    Launch,
    PodSettings,
    object_name,
    render_objects,
)
from kubelet_plugin.node.view import NodeView
from kubelet_plugin.reasons import DaemonPodReason

_POLL_SECONDS = 0.02
_DIAGNOSE_SECONDS = 2.0
_STOP_GRACE_SECONDS = 5


class StillStarting(ProblemError):
    """The call ran out of time, and the daemon may be ready for the next."""


class Daemons:
    def __init__(self, client: KubeClient, folders: MpsFolders, pod: PodSettings) -> None:
        self._client, self._pod = client, pod
        self.folders = folders

    def status(self, daemon_id: str) -> DaemonStatus:
        return read_status(self.folders.of(daemon_id).status)

    def deployment(self, daemon_id: str, call: Call) -> Json | None:
        name = object_name(daemon_id)
        return self._client.find(DEPLOYMENTS, name, self._pod.namespace, deadline=call.deadline)

    def ensure(self, launch: Launch, node: NodeView, call: Call) -> None:
        daemon = launch.record.daemon
        wanted, budget = render_objects(launch, self.folders.of(daemon.id), node, self._pod)
        existing = self.deployment(daemon.id, call)
        # A daemon that started before its tmpfs was there would never see its clients.
        misplaced = not self.folders.are_whole(daemon.id) and (
            existing is not None or daemon.id in self.folders.ids()
        )
        if misplaced or (existing and not self._can_stay(existing, wanted, launch.record)):
            self.remove(daemon.id, call)
            existing = None
        self.folders.create(daemon.id, daemon.shm_mib)
        if existing is None:
            self._create(DEPLOYMENTS, wanted, call)
        self._create(DISRUPTION_BUDGETS, budget, call)

    def _can_stay(self, existing: Json, wanted: Json, record: DaemonRecord) -> bool:
        found = DaemonRecord.on(existing)
        if "deletionTimestamp" in existing["metadata"] or found is None:
            return False
        if (found.boot_id, found.driver_version) != (record.boot_id, record.driver_version):
            return False
        # A daemon that runs is never replaced for a newer image or template.
        hashes = {o["metadata"]["annotations"].get(HASH_ANNOTATION) for o in (existing, wanted)}
        current = len(hashes) == 1 and existing["spec"].get("replicas") == 1
        return current or self.status(record.daemon.id).running

    def _create(self, resource: Resource, body: Json, call: Call) -> None:
        try:
            with suppress(errors.Conflict):
                self._client.create(resource, body, deadline=call.deadline)
        except errors.Unavailable:
            raise
        except errors.ApiError as error:
            raise ProblemError.of(refusal(self._pod.namespace, str(error))) from error

    def await_ready(self, daemon_id: str, call: Call) -> None:
        """Needs no lock. Pod status is seconds late, so readiness comes from the status folder."""
        next_look = time.monotonic() + min(_DIAGNOSE_SECONDS, call.remaining_seconds / 2)
        diagnosis = Diagnosis(still_starting(object_name(daemon_id), self._pod.namespace))
        since = time.monotonic()
        ready_mark = self.folders.of(daemon_id).status / READY
        while not is_held(ready_mark):
            if call.remaining_seconds <= 0:
                raise StillStarting.of(diagnosis.problem)
            if (now := time.monotonic()) >= next_look:
                previous, diagnosis = diagnosis, self._look(daemon_id, call) or diagnosis
                if diagnosis.problem.reason != previous.problem.reason:
                    since = now
                if now - since >= diagnosis.patience_seconds:
                    raise ProblemError.of(diagnosis.problem)
                next_look = time.monotonic() + _DIAGNOSE_SECONDS
            call.sleep(_POLL_SECONDS)

    def _look(self, daemon_id: str, call: Call) -> Diagnosis | None:
        brief = call.within(_DIAGNOSE_SECONDS)
        try:
            deployment, pods = self.deployment(daemon_id, brief), self._list(PODS, daemon_id, brief)
        except errors.Unavailable:
            return None  # a pod that is already on its way needs no API server
        name, status = object_name(daemon_id), self.status(daemon_id)
        return diagnose(name, self._pod.namespace, status, deployment, pods)

    def remove(self, daemon_id: str, call: Call) -> None:
        """Returns once the daemon is gone. Its folders stay, for `folders.remove`."""
        name, namespace = object_name(daemon_id), self._pod.namespace
        self._client.delete(DISRUPTION_BUDGETS, name, namespace, deadline=call.deadline)
        self._client.delete(DEPLOYMENTS, name, namespace, deadline=call.deadline)
        pause = 0.05
        while not self._is_gone(daemon_id, call):
            if call.remaining_seconds < 2 * pause:
                raise ProblemError(
                    DaemonPodReason.NOT_STOPPED,
                    f"the MPS daemon {name} has not ended yet",
                    f"the kubelet tries again by itself; if this lasts, {look(name, namespace)}",
                )
            call.sleep(pause)
            pause = min(0.5, pause * 1.5)

    def _is_gone(self, daemon_id: str, call: Call) -> bool:
        # While the garbage collector has not reached the ReplicaSet, it would replace the pod.
        if self._list(REPLICA_SETS, daemon_id, call):
            return False
        pods = self._list(PODS, daemon_id, call)
        for metadata in (pod["metadata"] for pod in pods):
            if metadata.get("deletionGracePeriodSeconds", float("inf")) > _STOP_GRACE_SECONDS:
                self._client.delete(
                    PODS,
                    metadata["name"],
                    self._pod.namespace,
                    grace_seconds=_STOP_GRACE_SECONDS,
                    deadline=call.deadline,
                )
        return not pods and not self.status(daemon_id).running

    def _list(self, resource: Resource, daemon_id: str, call: Call) -> list[Json]:
        labels = f"{names.DAEMON_LABEL}={daemon_id}"
        namespace = self._pod.namespace
        return list(self._client.list(resource, namespace, labels=labels, deadline=call.deadline))
