"""The rest of the plugin's only way to the driver and the GPUs."""

import time
from collections.abc import Callable
from pathlib import Path

from dra_driver.driver_root import DriverFiles, DriverLocation
from dra_driver.models.partitions import Slot
from dra_driver.nvml.findings import GpuProcess
from dra_driver.nvml.modes import ComputeMode
from dra_driver.problems import Problem, ProblemError
from kubelet_plugin.hardware.access import Access
from kubelet_plugin.hardware.carving import Carving
from kubelet_plugin.hardware.controls import Controls
from kubelet_plugin.hardware.health import HealthPolicy
from kubelet_plugin.hardware.launcher import Timing
from kubelet_plugin.hardware.reasons import HardwareReason
from kubelet_plugin.hardware.store import RosterStore
from kubelet_plugin.hardware.tracker import Carved, Hardware, Tracker
from kubelet_plugin.hardware.visitor import Visitor
from kubelet_plugin.hardware.watcher import Watcher
from kubelet_plugin.worker import Worker

__all__ = ["Carved", "GpuProcess", "Hardware", "HardwareMonitor"]

# Two of the workers are woken by each change. Unwoken, they only retry a save that failed.
_IDLE_SECONDS = 60.0
_BEING_READ = Problem(
    HardwareReason.DRIVER_BEING_READ,
    "the plugin has not finished reading the node's NVIDIA driver",
    "wait for the next try; if this lasts, run gpu-dra doctor on the node",
)


class HardwareMonitor:
    """`on_change` is called from one thread, which may skip a state that has already passed."""

    def __init__(
        self,
        location: DriverLocation,
        policy: HealthPolicy,
        state_folder: Path,
        on_change: Callable[[Hardware], None],
        timing: Timing = Timing(),  # noqa: B008 (frozen)
        *,
        dynamic_mig: bool = False,
    ) -> None:
        self._on_change, self._timing = on_change, timing
        self._announced: Hardware | None = None
        self._store = RosterStore(state_folder, location.host_root)
        self._tracker = Tracker(self._store.load(), policy, self._wake_all, dynamic_mig)
        self._watcher = Watcher(location, self._tracker, timing)
        self._visitor = Visitor(location.host_root, self._tracker, timing, self._renew_watch)
        self._watching = Worker("gpu-watcher", self._watcher.step, timing.poll_seconds)
        self._workers = (
            self._watching,
            Worker("gpu-visitor", self._visitor.step, _IDLE_SECONDS),
            Worker("gpu-announcer", self._announce, _IDLE_SECONDS),
        )
        self._access = Access(
            location.host_root, self._tracker, self._watcher, timing, on_hang=self._renew_watch
        )
        self._controls = Controls(state_folder, self._tracker, self._access, timing)
        self._carving = Carving(self._access)

    def start(self) -> None:
        for worker in self._workers:
            worker.start()

    def stop(self) -> None:
        # First, as this ends whatever the workers wait for.
        for part in (self._watcher, self._visitor, self._access):
            part.close()
        for worker in self._workers:
            worker.stop()
        if self._tracker.hardware is not None:
            self._store.save(self._tracker.roster)

    def current(self, timeout_seconds: float) -> Hardware:
        """Calls no NVML, and never returns files that have since been replaced."""
        deadline = time.monotonic() + timeout_seconds
        while True:
            hardware = self._tracker.hardware
            if hardware is not None:
                if hardware.files is None or hardware.files.is_current():
                    return hardware
                self._watching.wake()
            if not self._tracker.wait_for_other(hardware, deadline - time.monotonic()):
                return Hardware(problems=(_BEING_READ,))

    def compute_mode(self, uuid: str) -> ComputeMode | None:
        """None where the device has none."""
        return self._controls.compute_mode(self._usable_files(), uuid)

    def set_compute_mode(self, uuid: str, mode: ComputeMode) -> bool:
        """False where the device has none."""
        return self._controls.set_compute_mode(self._usable_files(), uuid, mode)

    def set_time_slice(self, uuid: str, level: int) -> None:
        self._controls.set_time_slice(self._usable_files(), uuid, level)

    def processes(self, timeout_seconds: float = 2.0) -> tuple[GpuProcess, ...]:
        """Compute processes and MPS clients on the GPUs in service. Never raises."""
        watch = self._watcher.watch
        return watch.session.processes(watch.indices, timeout_seconds) if watch else ()

    def track_carved(self, carved: Callable[[], Carved]) -> None:
        """`carved` is asked at each look, and must not wait. All other instances are foreign."""
        self._tracker.carved = carved

    def look_again(self, uuid: str) -> None:
        self._carving.look_again(self._usable_files(), uuid)

    def create_instance(self, uuid: str, slot: Slot) -> None:
        """A GPU instance, and a compute instance that fills it."""
        self._carving.create(self._usable_files(), uuid, slot)

    def destroy_instance(self, uuid: str, slot: Slot) -> None:
        self._carving.destroy(self._usable_files(), uuid, slot)

    def set_mig_mode(self, uuid: str, enabled: bool) -> None:
        """Refused unless the GPU is idle, has no instance, and needs no reset for it."""
        self._carving.set_mode(self._usable_files(), uuid, enabled)

    def _usable_files(self) -> DriverFiles:
        hardware = self.current(self._timing.hang_seconds)
        if hardware.files is None or hardware.inventory is None:
            raise ProblemError.of(hardware.problems[0])
        return hardware.files

    def _wake_all(self) -> None:
        for worker in self._workers:
            # With no driver, the watcher keeps to its own pace of retries.
            if worker is not self._watching or self._watcher.watch:
                worker.wake()

    def _renew_watch(self) -> None:
        self._watcher.ask_renewal()
        self._watching.wake()

    def _announce(self) -> None:
        hardware, roster = self._tracker.snapshot()
        if hardware is None:
            return
        self._store.save(roster)
        if hardware is not self._announced:
            self._on_change(hardware)
            self._announced = hardware
