"""Tells pods, in Events, what has befallen their MPS daemon and what it cannot do for them."""

import logging
from collections.abc import Callable, Iterable

from dra_driver.kube.events import EventRecorder, Subject
from dra_driver.models.prepared import Phase
from dra_driver.node_state.records import RecordStore
from dra_driver.problems import Problem
from dra_driver.supervisor.status import DaemonStatus
from kubelet_plugin.mps import advice
from kubelet_plugin.node.pods import PodView

log = logging.getLogger(__name__)


class Notifier:
    def __init__(
        self,
        store: RecordStore,
        status: Callable[[str], DaemonStatus],
        pods: Callable[[], Iterable[PodView]],
        events: EventRecorder,
    ) -> None:
        self._store, self._status, self._pods, self._events = store, status, pods, events
        self._sent: set[tuple[Subject, Problem]] = set()
        self._restarts = {
            daemon.id: status(daemon.id).restarts
            for record in store.all()
            for daemon in record.daemons
        }

    def check(self) -> None:
        records = [r for r in self._store.all() if r.daemons and r.phase is Phase.PREPARED]
        clients = advice.find_clients(self._pods(), records) if records else []
        due = {
            (client.pod.subject, problem)
            for client in clients
            for problem in advice.container_warnings(client)
        }
        restarts = {}
        for daemon in {daemon.id: daemon for r in records for daemon in r.daemons}.values():
            status = self._status(daemon.id)
            served = [client for client in clients if daemon.id in client.daemon_ids]
            problems = []
            if status.ready and (warning := advice.user_warning(daemon, status.multi_user, served)):
                problems.append(warning)
            restarts[daemon.id] = status.restarts
            if status.restarts > self._restarts.get(daemon.id, 0):
                problems.append(advice.restart_warning(status.restarts, status.problem))
                log.warning("%s", problems[-1], extra={"daemon": daemon.id})
            due.update((client.pod.subject, problem) for client in served for problem in problems)
        for subject, problem in due - self._sent:
            self._events.warn(subject, problem)
        self._sent, self._restarts = due, restarts
