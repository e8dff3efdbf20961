"""Undoing a record: for the kubelet, and for a claim that went away without its word."""

import logging
import time
from dataclasses import dataclass, field
from typing import Protocol

from dra_driver.models.prepared import Phase, PreparedClaim
from dra_driver.node_state.cdi_files import CdiFiles
from dra_driver.node_state.records import RecordStore
from kubelet_plugin.claims.calls import Call
from kubelet_plugin.claims.carver import Carver
from kubelet_plugin.claims.effects import Effects, GpuOutOfReach
from kubelet_plugin.claims.machine import Machine

log = logging.getLogger(__name__)


class AdoptedRemains(Protocol):
    """What another driver made for the claims that were adopted from it."""

    def has_specs(self, record: PreparedClaim) -> bool: ...
    def is_in_use(self, record: PreparedClaim) -> bool: ...
    def remove(self, record: PreparedClaim, call: Call) -> None: ...


@dataclass(kw_only=True)
class Releaser:
    """The caller holds the claim's lock."""

    machine: Machine
    store: RecordStore
    effects: Effects
    carver: Carver
    specs: CdiFiles
    remains: AdoptedRemains | None = None
    # How long the kubelet has to unprepare a force-deleted pod's claim itself. It may be just
    # about to start or to stop the containers, so that none shows.
    grace_seconds: float = 15.0
    _due: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # What went away while the plugin was down has had its time.
        self._due = {record.ref.uid: 0.0 for record in self.store.all()}

    def release(self, record: PreparedClaim, call: Call) -> None:
        uid = record.ref.uid
        if record.has_effects:
            if record.phase is not Phase.RELEASING:
                self.store.note(record.in_phase(Phase.RELEASING))
            try:
                if record.adopted and self.remains:
                    self.remains.remove(record, call)
                self.effects.undo(record, call)
                self.carver.undo(record, call)  # second, as an MPS server holds its instance
            except GpuOutOfReach:
                self.specs.remove(uid)
                if record.daemons:  # They are gone, so the retries need not ask the API server.
                    rest = record.model_copy(update={"daemons": ()})
                    self.store.note(rest.in_phase(Phase.RELEASING))
                raise
        # Last, since a lost record is rebuilt from the spec.
        self.specs.remove(uid)
        self.store.remove(uid)
        self._due.pop(uid, None)

    def seen_alive(self, uid: str) -> None:
        self._due.pop(uid, None)

    def release_abandoned(self, record: PreparedClaim, call: Call) -> bool:
        """For a record whose claim is gone. False while it is too soon, or a container runs."""
        uid = record.ref.uid
        due = self._due.setdefault(uid, time.monotonic() + self.grace_seconds)
        is_current = record.boot_id == self.machine.boot_id
        if (is_current and time.monotonic() < due) or uid in self.machine.claims_in_use():
            return False
        if is_current and record.adopted and self.remains and self.remains.is_in_use(record):
            return False
        self.release(record, call)
        log.info("released a claim that no longer exists", extra={"claim": str(record.ref)})
        return True
