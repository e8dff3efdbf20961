"""The changes that a record stands for. Each is safe to repeat, and has an undo."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager

from dra_driver.models.prepared import Daemon, GpuSetting, Phase, PreparedClaim
from dra_driver.node_state.records import RecordStore
from dra_driver.nvml.modes import ComputeMode
from dra_driver.nvml.verdict import RESET
from dra_driver.problems import ProblemError
from kubelet_plugin.cdi.specs import SpecBuilder
from kubelet_plugin.claims.calls import Call, Locks
from kubelet_plugin.claims.machine import Driver, Machine
from kubelet_plugin.hardware.reasons import HardwareReason
from kubelet_plugin.mps.daemons import Daemons
from kubelet_plugin.mps.manifests import DaemonRecord, Launch

log = logging.getLogger(__name__)
_TIME_SLICE_ATTEMPTS = 4


class GpuOutOfReach(ProblemError):
    """All is undone but changes to a GPU, which must wait for its driver or for a process."""


class Effects:
    def __init__(
        self,
        machine: Machine,
        store: RecordStore,
        daemons: Daemons,
        builder: SpecBuilder,
        locks: Locks,
    ) -> None:
        self._machine, self._store, self._daemons = machine, store, daemons
        self._builder, self._locks = builder, locks
        self._failed_resets: Counter[str] = Counter()  # of the time slice, in a row, by GPU

    def apply(self, record: PreparedClaim, driver: Driver, call: Call) -> None:
        """Starts daemons, but does not wait for them."""
        with self._holding(record, call):
            for daemon in record.daemons:
                launch = self._launch(daemon, record, driver)
                if self._is_on_its_way_out(daemon, record, call):
                    self._daemons.remove(daemon.id, call)
                self._daemons.ensure(launch, self._machine.node(call), call)
            # A server starts only for a client, so the daemon's pod can be on its way meanwhile.
            for setting in record.settings:
                self._set_compute_mode(setting.uuid, setting.compute_mode)
                if setting.time_slice:
                    self._machine.gpus.set_time_slice(setting.uuid, setting.time_slice)

    def are_in_force(self, record: PreparedClaim, call: Call) -> bool:
        """Whether a prepared neighbour on a shared GPU has seen to it all."""
        if any(device.share is None for device in record.devices):
            return False
        with self._holding(record, call):
            prepared = [
                other
                for other in self._active_besides(record)
                if other.phase is Phase.PREPARED and not other.salvaged
            ]
            covered = {
                device.uuid for other in prepared for device in other.devices if device.share
            }
            mode_of = self._machine.gpus.compute_mode
            return (
                all(device.uuid in covered for device in record.devices)
                and all(self._daemons.status(daemon.id).ready for daemon in record.daemons)
                and all(mode_of(s.uuid) in (None, s.compute_mode) for s in record.settings)
            )

    def undo(self, record: PreparedClaim, call: Call) -> None:
        """Leaves alone what another claim relies on."""
        with self._holding(record, call):
            others = list(self._active_besides(record))
            needed = {daemon.id for other in others for daemon in other.daemons}
            for daemon in record.daemons:
                if daemon.id not in needed:
                    self._daemons.remove(daemon.id, call)
                    self._daemons.folders.remove(daemon.id)
            if record.boot_id != self._machine.boot_id:
                return  # a reboot has reset the GPUs
            taken = {setting.uuid for other in others for setting in other.settings}
            failures = []
            for setting in record.settings:
                try:
                    if setting.uuid not in taken:
                        self._restore(setting, call)
                except ProblemError as error:
                    failures.append(error.problem)
            if failures:
                raise GpuOutOfReach.of(failures[0])

    def _is_on_its_way_out(self, daemon: Daemon, record: PreparedClaim, call: Call) -> bool:
        """A shared daemon whose removal was cut off still says that it is ready, for a moment."""
        claims = (record, *self._active_besides(record))
        may_have_clients = any(
            claim.phase is Phase.PREPARED and daemon.id in (each.id for each in claim.daemons)
            for claim in claims
        )
        return (
            not may_have_clients
            and daemon.id in self._daemons.folders.ids()
            and self._daemons.deployment(daemon.id, call) is None
        )

    def _holding(self, record: PreparedClaim, call: Call) -> AbstractContextManager[None]:
        names = [daemon.id for daemon in record.daemons] + [s.uuid for s in record.settings]
        return self._locks.hold("effect", names, call)

    def _active_besides(self, record: PreparedClaim) -> Iterator[PreparedClaim]:
        for other in self._store.all():
            current = other.boot_id == self._machine.boot_id and other.phase is not Phase.RELEASING
            if current and other.ref.uid != record.ref.uid:
                yield other

    def _launch(self, daemon: Daemon, record: PreparedClaim, driver: Driver) -> Launch:
        return Launch(
            record=DaemonRecord(
                daemon=daemon,
                settings=tuple(s for s in record.settings if s.uuid in daemon.uuids),
                boot_id=record.boot_id,
                driver_version=driver.inventory.driver_version,
            ),
            claim_uid=None if daemon.shared else record.ref.uid,
            driver_root=str(driver.files.root.host_path),
            runtime_folders=tuple(map(str, driver.files.runtime_folders)),
            device_nodes=self._builder.daemon_nodes(daemon, driver.files, driver.inventory),
        )

    def _set_compute_mode(self, uuid: str, mode: int) -> None:
        if self._machine.gpus.compute_mode(uuid) not in (None, mode):
            self._machine.gpus.set_compute_mode(uuid, ComputeMode(mode))

    def _restore(self, setting: GpuSetting, call: Call) -> None:
        if setting.compute_mode == setting.previous_compute_mode and not setting.time_slice:
            return
        inventory = self._machine.driver(call.within(10)).inventory
        if all(gpu.uuid != setting.uuid for gpu in inventory.gpus):
            # It may return with no reset, and so with our settings.
            message = f"the driver does not list {setting.uuid}"
            raise ProblemError(HardwareReason.GPU_UNREACHABLE, message, RESET)
        if setting.compute_mode != setting.previous_compute_mode:
            self._set_compute_mode(setting.uuid, setting.previous_compute_mode)
        if setting.time_slice:
            self._reset_time_slice(setting.uuid)

    def _reset_time_slice(self, uuid: str) -> None:
        self._machine.gpus.compute_mode(uuid)  # A GPU that does not answer uses up no attempt.
        try:
            self._machine.gpus.set_time_slice(uuid, 0)
        except ProblemError as error:
            self._failed_resets[uuid] += 1
            if self._failed_resets[uuid] < _TIME_SLICE_ATTEMPTS:
                raise
            # Then nvidia-smi most likely never worked here, and set nothing. Holding on to the
            # record would keep the GPU from every later claim.
            log.warning("cannot reset the time slice of %s: %s", uuid, error)
        self._failed_resets.pop(uuid, None)
