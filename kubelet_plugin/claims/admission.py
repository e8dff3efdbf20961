"""Turns a claim into a durable record, unless another claim holds its devices."""

import time
from dataclasses import dataclass
from enum import Enum, auto

from dra_driver.models.claims import Claim
from dra_driver.models.prepared import Phase, PreparedClaim
from dra_driver.node_state.records import RecordStore
from kubelet_plugin.cdi.specs import SpecBuilder
from kubelet_plugin.claims.calls import Busy, Call, Locks
from kubelet_plugin.claims.machine import Driver, Machine
from kubelet_plugin.claims.reader import ClaimReader
from kubelet_plugin.claims.release import Releaser
from kubelet_plugin.planning.conflicts import Conflict, find_conflict
from kubelet_plugin.planning.plan import plan_claim

_MPS_PROGRAMS = ("nvidia-cuda-mps-control", "nvidia-cuda-mps-server")


class _Holder(Enum):
    GONE = auto()
    STAYING = auto()
    UNSETTLED = auto()


@dataclass(frozen=True, kw_only=True)
class Admission:
    machine: Machine
    store: RecordStore
    reader: ClaimReader
    releaser: Releaser
    builder: SpecBuilder
    locks: Locks
    # How long to wait for a holder whose claim is gone, as a failed prepare costs a minute.
    patience_seconds: float = 5.0

    def admit(self, claim: Claim, driver: Driver, call: Call) -> PreparedClaim:
        """The caller holds the claim's lock. Replaces a salvaged record."""
        salvaged = self.store.get(claim.ref.uid)
        running = bool(salvaged and salvaged.devices)
        plan = plan_claim(claim, self.machine.facts(driver), running=running)
        if running:
            plan = plan.in_phase(Phase.PREPARED)  # so that no failure rolls it back
        self._check_the_node_has_it_all(plan, driver)
        give_up = time.monotonic() + min(self.patience_seconds, call.remaining_seconds)
        while True:
            with self.locks.hold("GPU", plan.held_gpus, call):
                call.check()
                conflict = find_conflict(plan, self.store.all(), driver.inventory)
                if conflict is None:
                    record = self._beside_its_neighbours(plan)
                    self.store.save(record)
                    return record
            if not self._clear(conflict, call):
                if time.monotonic() >= give_up:
                    raise conflict.error()
                call.sleep(0.25)

    def _check_the_node_has_it_all(self, plan: PreparedClaim, driver: Driver) -> None:
        for program in _MPS_PROGRAMS if plan.daemons else ():
            driver.files.require(program)
        if any(setting.time_slice for setting in plan.settings):
            driver.files.require("nvidia-smi")
        if plan.has_effects:
            self.builder.build(plan, driver.files, driver.inventory)

    def _beside_its_neighbours(self, plan: PreparedClaim) -> PreparedClaim:
        if not plan.has_effects:
            return plan
        current = [r for r in self.store.all() if r.boot_id == self.machine.boot_id]
        current.sort(key=lambda record: not record.salvaged)  # so that a guess is overruled
        # A shared daemon keeps the settings that it started with, whatever its policy says now.
        running = {d.id: d for record in current for d in record.daemons if d.shared}
        # Where a record has changed the mode already, it alone knows what was there before.
        modes = {s.uuid: s.previous_compute_mode for record in current for s in record.settings}
        for setting in plan.settings:
            if setting.uuid not in modes:
                modes[setting.uuid] = int(self.machine.gpus.compute_mode(setting.uuid) or 0)
        return plan.model_copy(
            update={
                "daemons": tuple(running.get(daemon.id, daemon) for daemon in plan.daemons),
                "settings": tuple(
                    setting.model_copy(update={"previous_compute_mode": modes[setting.uuid]})
                    for setting in plan.settings
                ),
            }
        )

    def _clear(self, conflict: Conflict, call: Call) -> bool:
        """Whether a holder has gone. Raises if all are there to stay."""
        staying = 0
        for holder in conflict.holders:
            outcome = self._evict(holder, call)
            if outcome is _Holder.GONE:
                return True
            staying += outcome is _Holder.STAYING
        if staying == len(conflict.holders):
            raise conflict.error()
        return False

    def _evict(self, seen: PreparedClaim, call: Call) -> _Holder:
        uid = seen.ref.uid
        try:
            with self.locks.hold(
                "claim", [uid], call if seen.phase is Phase.RELEASING else call.within(0)
            ):
                holder = self.store.get(uid)
                if holder is None:
                    return _Holder.GONE
                if holder.phase is Phase.RELEASING or holder.boot_id != self.machine.boot_id:
                    self.releaser.release(holder, call)
                    return _Holder.GONE
                if self.reader.owner_of(holder, call):
                    return _Holder.STAYING
                released = self.releaser.release_abandoned(holder, call)
                return _Holder.GONE if released else _Holder.UNSETTLED
        except Busy:
            return _Holder.UNSETTLED
