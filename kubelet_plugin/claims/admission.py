"""Turns a claim into a durable record, unless another claim holds its devices."""

import time
from dataclasses import dataclass
from enum import Enum, auto

from dra_driver.models.claims import Claim
from dra_driver.models.prepared import Phase, PreparedClaim
from dra_driver.node_state.records import RecordStore
from dra_driver.problems import ProblemError
from kubelet_plugin.cdi.specs import SpecBuilder
from kubelet_plugin.claims.calls import Busy, Call, Locks
from kubelet_plugin.claims.carver import is_as_carved
from kubelet_plugin.claims.machine import Driver, Machine
from kubelet_plugin.claims.reader import ClaimReader
from kubelet_plugin.claims.release import Releaser
from kubelet_plugin.planning.conflicts import Conflict, find_conflict
from kubelet_plugin.planning.plan import plan_claim
from kubelet_plugin.reasons import ClaimReason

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
        plan = self._plan(claim, driver, running)
        self._check_the_node_has_it_all(plan, driver)
        give_up = time.monotonic() + min(self.patience_seconds, call.remaining_seconds)
        while True:
            with self.locks.hold("GPU", plan.held_gpus, call):
                call.check()
                conflict = find_conflict(plan, self.store.all(), driver.inventory)
                if conflict is None:
                    if driver.inventory.is_carvable or (salvaged and salvaged.instances):
                        plan = self._plan_for_the_layout_of_now(claim, plan, running, call)
                    record = self._beside_its_neighbours(plan)
                    self.store.save(record)
                    return record
            if not self._clear(conflict, call):
                if time.monotonic() >= give_up:
                    raise conflict.error()
                call.sleep(0.25)

    def complete(self, claim: Claim, record: PreparedClaim, driver: Driver) -> PreparedClaim:
        """The record with its carved devices' UUIDs, which NVML gives only once they exist."""
        plan = plan_claim(claim, self.machine.facts(driver), running=True)
        if plan.instances != record.instances or not is_as_carved(plan, driver.inventory):
            raise ProblemError(
                ClaimReason.DEVICE_NOT_FOUND,
                f"NVML does not list a MIG device that was carved for the claim {claim.ref}",
                f"see `kubectl describe gpunode {self.machine.name}`, and stop any other tool "
                "that changes the node's MIG set-up",
            )
        kept = {"phase": record.phase, "settings": record.settings, "mig_modes": record.mig_modes}
        shared = {daemon.id: daemon for daemon in record.daemons if daemon.shared}
        daemons = tuple(shared.get(daemon.id, daemon) for daemon in plan.daemons)
        return plan.model_copy(update=kept | {"daemons": daemons})

    def _plan(self, claim: Claim, driver: Driver, running: bool) -> PreparedClaim:
        plan = plan_claim(claim, self.machine.facts(driver), running=running)
        # So that no failure rolls back a claim that runs.
        return plan.in_phase(Phase.PREPARED) if running else plan

    def _plan_for_the_layout_of_now(
        self, claim: Claim, plan: PreparedClaim, running: bool, call: Call
    ) -> PreparedClaim:
        """To record a place is to own what stands there, so the last look may be too old."""
        # Before the look: a record goes only when it has put the mode back.
        current = (r for r in self.store.all() if r.boot_id == self.machine.boot_id)
        previous = {mode.uuid: mode.previous for record in current for mode in record.mig_modes}
        for uuid in plan.held_gpus if running else plan.reshaped_gpus:
            self.machine.gpus.look_again(uuid)
        plan = self._plan(claim, self.machine.driver(call), running)
        modes = tuple(
            mode.model_copy(update={"previous": previous.get(mode.uuid, mode.previous)})
            for mode in plan.mig_modes
        )
        return plan.model_copy(update={"mig_modes": modes})

    def _check_the_node_has_it_all(self, plan: PreparedClaim, driver: Driver) -> None:
        for program in _MPS_PROGRAMS if plan.daemons else ():
            driver.files.require(program)
        if any(setting.time_slice for setting in plan.settings):
            driver.files.require("nvidia-smi")
        if plan.has_effects:
            self.builder.encode(plan, driver.files, driver.inventory)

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
