"""The MIG instances and modes that a record stands for. Each change has an undo.

An instance is the plugin's if a record of this boot names its place. The record is written before
the instance is made and removed after it has gone, so a kill at any point leaves no orphan.
"""

import logging
from contextlib import AbstractContextManager
from dataclasses import dataclass

from dra_driver.models.inventory import Inventory
from dra_driver.models.partitions import Slot
from dra_driver.models.prepared import MigMode, Phase, PreparedClaim
from dra_driver.models.shapes import parse_name
from dra_driver.node_state.records import RecordStore
from dra_driver.problems import ProblemError
from kubelet_plugin.claims.calls import Call, Locks
from kubelet_plugin.claims.effects import GpuOutOfReach
from kubelet_plugin.claims.machine import Machine
from kubelet_plugin.hardware.reasons import HardwareReason

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Carver:
    machine: Machine
    store: RecordStore
    locks: Locks
    # How long one call waits for a process to let go. The janitor goes on trying after that.
    patience_seconds: float = 3.0

    def carved(self) -> set[tuple[str, Slot]]:
        return {instance for record in self._of_this_boot() for instance in record.instances}

    def apply(self, record: PreparedClaim, call: Call) -> None:
        with self._holding(record, call):
            for mode in record.mig_modes:
                self.machine.gpus.set_mig_mode(mode.uuid, mode.enabled)
            for uuid, slot in record.instances:
                call.check()
                self.machine.gpus.create_instance(uuid, slot)

    def undo(self, record: PreparedClaim, call: Call) -> None:
        if record.boot_id != self.machine.boot_id:
            return  # a reboot has wiped them, and what stands in their place is someone else's
        patience = call.within(self.patience_seconds)
        while failures := self._try_undo(record, call):
            busy = [it for it in failures if it.problem.reason == HardwareReason.GPU_BUSY]
            if not busy or not patience.remaining_seconds:
                raise GpuOutOfReach.of(failures[0].problem)
            call.sleep(0.1)

    def _try_undo(self, record: PreparedClaim, call: Call) -> list[ProblemError]:
        failures = []
        with self._holding(record, call):
            for uuid, slot in record.instances:
                try:
                    self.machine.gpus.destroy_instance(uuid, slot)
                except ProblemError as error:
                    failures.append(error)
            for mode in record.mig_modes:
                try:
                    self._restore(mode, record)
                except ProblemError as error:
                    failures.append(error)
        return failures

    def _restore(self, mode: MigMode, record: PreparedClaim) -> None:
        others = (it for it in self._of_this_boot() if it.ref.uid != record.ref.uid)
        holders = [other for other in others if mode.uuid in other.held_gpus]
        if mode.enabled == mode.previous or any(it.phase is not Phase.RELEASING for it in holders):
            return
        try:
            self.machine.gpus.set_mig_mode(mode.uuid, mode.previous)
        except ProblemError as error:
            if error.problem.reason not in (
                HardwareReason.GPU_BUSY,
                HardwareReason.MIG_CHANGE_REFUSED,
            ):
                raise
            # The GPU is on offer in either mode, so this is not worth keeping it from claims.
            if not holders:
                log.warning("MIG mode stays as the claim had it: %s", error.problem.message)

    def _of_this_boot(self) -> list[PreparedClaim]:
        return [record for record in self.store.all() if record.boot_id == self.machine.boot_id]

    def _holding(self, record: PreparedClaim, call: Call) -> AbstractContextManager[None]:
        return self.locks.hold("the MIG layout of", record.reshaped_gpus, call)


def is_as_carved(record: PreparedClaim, inventory: Inventory) -> bool:
    """Whether each carved device exists, under the UUID that the record has for it."""
    for device in record.devices:
        found = inventory.devices.get(parse_name(device.allocation.device)[0])
        if device.slot and (found is None or found.uuid != device.uuid):
            return False
    return True
