"""Turns a claim into a durable record, unless another claim holds its devices."""

import time
from dataclasses import dataclass

from dra_driver.models.claims import Claim
from dra_driver.models.prepared import GpuSetting, Phase, PreparedClaim
from dra_driver.node_state.records import RecordStore
from kubelet_plugin.cdi.specs import SpecBuilder
from kubelet_plugin.claims.calls import Busy, Call, Locks
from kubelet_plugin.claims.machine import Driver, Machine
from kubelet_plugin.claims.reader import ClaimReader
from kubelet_plugin.claims.release import Releaser
from kubelet_plugin.planning.conflicts import Conflict, find_conflict
from kubelet_plugin.planning.plan import plan_claim

_MPS_PROGRAMS = ("nvidia-cuda-mps-control", "nvidia-cuda-mps-server")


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
                conflict = find_conflict(plan, self.store.all())
                if conflict is None:
                    settings = tuple(map(self._with_previous_mode, plan.settings))
                    record = plan.model_copy(update={"settings": settings})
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

    def _with_previous_mode(self, setting: GpuSetting) -> GpuSetting:
        # Where a record has changed the mode already, it alone knows what was there before.
        known = (
            other.previous_compute_mode
            for record in self.store.all()
            if record.boot_id == self.machine.boot_id
            for other in record.settings
            if other.uuid == setting.uuid
        )
        mode = next(known, None)
        if mode is None:
            mode = self.machine.gpus.compute_mode(setting.uuid) or 0
        return setting.model_copy(update={"previous_compute_mode": int(mode)})

    def _clear(self, conflict: Conflict, call: Call) -> bool:
        """Whether the holder has gone. Raises if it is there to stay."""
        uid = conflict.holder.ref.uid
        leaving = conflict.holder.phase is Phase.RELEASING
        try:
            with self.locks.hold("claim", [uid], call if leaving else call.within(0)):
                holder = self.store.get(uid)
                if holder is None:
                    return True
                if holder.phase is Phase.RELEASING or holder.boot_id != self.machine.boot_id:
                    self.releaser.release(holder, call)
                    return True
                if self.reader.owner_of(holder, call):
                    raise conflict.error()
                return self.releaser.release_abandoned(holder, call)
        except Busy:
            return False
