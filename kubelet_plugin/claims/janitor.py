"""Brings the node back in line with its records, and the records with their claims."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from dra_driver.kube.errors import ApiError
from dra_driver.models.claims import ClaimRef
from dra_driver.models.prepared import Daemon, Phase, PreparedClaim
from dra_driver.problems import ProblemError
from kubelet_plugin.claims.calls import Busy, Call
from kubelet_plugin.claims.carver import is_as_carved
from kubelet_plugin.claims.preparer import Preparer
from kubelet_plugin.mps.manifests import DaemonRecord

log = logging.getLogger(__name__)
_CALL_SECONDS = 40.0
_RETRY_SECONDS = 3.0


class Janitor:
    """`deployed` gives the ids of the daemons that have a Deployment, as last seen."""

    def __init__(self, preparer: Preparer, deployed: Callable[[], Iterable[str]]) -> None:
        self._preparer, self._deployed = preparer, deployed
        self._store, self._machine = preparer.store, preparer.machine
        self._daemons, self._releaser = preparer.daemons, preparer.releaser
        self._to_apply: set[str] = set()
        self._complaints: dict[tuple[str, str], str] = {}

    def driver_changed(self) -> None:
        """Its files may have moved, and a reload resets the GPUs' settings."""
        self._to_apply = {record.ref.uid for record in self._store.all()}

    def sweep(self) -> float | None:
        """Returns the seconds after which to look again, if something is unfinished."""
        if self._preparer.too_new:
            return None
        if self._preparer.salvager.lost:
            self._preparer.settled_driver(Call.lasting(_CALL_SECONDS))
        records = self._store.all()
        in_use = self._machine.claims_in_use() if records else set()
        deployed = set(self._deployed())
        # Not by name, which a deleted claim shares with its successor.
        jobs = {
            (ref.uid, str(ref)): partial(self._tend, ref.uid, ref.uid in in_use, deployed)
            for ref in (record.ref for record in records)
        }
        recorded = {daemon.id for record in records for daemon in record.daemons}
        for daemon_id in (deployed | self._daemons.folders.ids()) - recorded:
            jobs[daemon_id, daemon_id] = partial(self._remove_stray, daemon_id)
        self._complaints = {key: text for key, text in self._complaints.items() if key in jobs}
        with ThreadPoolExecutor(4, "janitor") as pool:
            finished = list(pool.map(self._attempt, jobs, jobs.values()))
        return None if all(finished) else _RETRY_SECONDS

    def _attempt(self, subject: tuple[str, str], job: Callable[[Call], bool]) -> bool:
        try:
            finished = job(Call.lasting(_CALL_SECONDS))
        except Busy:
            return False
        except (ProblemError, ApiError, OSError) as error:
            kind = error.problem.reason if isinstance(error, ProblemError) else type(error).__name__
            if self._complaints.get(subject) != kind:
                log.warning("cannot tidy up yet: %s", error, extra={"claim": subject[1]})
            self._complaints[subject] = kind
            return False
        self._complaints.pop(subject, None)
        return finished

    def _tend(self, uid: str, in_use: bool, deployed: set[str], call: Call) -> bool:
        preparer = self._preparer
        with (
            preparer.in_flight.track(uid, call),
            preparer.locks.hold("claim", [uid], call.within(0)),
        ):
            record = self._store.get(uid)
            if record is None:
                return True
            if record.phase is Phase.RELEASING:
                self._releaser.release(record, call)
                return True
            outdated = record.salvaged or record.boot_id != self._machine.boot_id
            outdated = outdated or self._has_lost_an_instance(record)
            if record.adopted and not (outdated or record.ref.name):
                return True  # with no name to ask for, only the kubelet can say that it has ended
            if outdated or not in_use:
                # Briefly: the kubelet's own call for this claim waits meanwhile.
                claim = preparer.reader.owner_of(record, call.within(2))
                if claim is None:
                    return self._releaser.release_abandoned(record, call)
                self._releaser.seen_alive(uid)
                if outdated:
                    preparer.prepare_locked(claim, self._machine.driver(call), call)
                    log.info("prepared again", extra={"claim": str(record.ref)})
                    return True
            if record.phase is Phase.PREPARED and not record.adopted:
                self._repair(record, deployed, call)
            return True

    def _has_lost_an_instance(self, record: PreparedClaim) -> bool:
        """As a reset of the GPU, or a reload of the driver, wipes them."""
        if record.phase is not Phase.PREPARED or not record.instances:
            return False
        inventory = self._machine.gpus.current(0).inventory
        return inventory is not None and not is_as_carved(record, inventory)

    def _repair(self, record: PreparedClaim, deployed: set[str], call: Call) -> None:
        uid, to_apply = record.ref.uid, self._to_apply
        sound = self._preparer.specs.path(uid).exists() and all(
            daemon.id in deployed and self._daemons.status(daemon.id).running
            for daemon in record.daemons
        )
        if uid in to_apply or not sound:
            driver = self._machine.driver(call.within(2))
            self._preparer.effects.apply(record, driver, call)
            self._preparer.write_spec(record, driver)
            to_apply.discard(uid)

    def _remove_stray(self, daemon_id: str, call: Call) -> bool:
        """No record names this daemon, and so no CDI spec: no container was given it."""
        found = DaemonRecord.on(self._daemons.deployment(daemon_id, call) or {})
        if found or daemon_id in self._daemons.folders.ids():
            stray = PreparedClaim(
                ref=ClaimRef(uid="", namespace="", name=""),
                boot_id=found.boot_id if found else "",
                phase=Phase.RELEASING,
                daemons=(Daemon(id=daemon_id),),
                settings=found.settings if found else (),
            )
            self._preparer.effects.undo(stray, call)
        return True
