"""Putting a GPU's settings and MIG layout back with no plugin running."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from dra_driver.driver_root import DriverFiles, DriverLocation, link_privately, locate_driver
from dra_driver.models.inventory import Gpu
from dra_driver.models.partitions import Slot
from dra_driver.models.prepared import GpuSetting, MigMode
from dra_driver.nvml import codes
from dra_driver.nvml.process import ChildGoneError, NvmlCallError
from dra_driver.nvml.session import HANG_SECONDS, NvmlSession, read_inventory, start_session
from dra_driver.problems import ProblemError
from dra_driver.removal.reasons import RemovalReason


class GpuRestorer:
    """Looks for the driver only when a GPU needs it: a node may have lost its driver as well."""

    def __init__(self, location: DriverLocation) -> None:
        self._location = location

    def restore(self, setting: GpuSetting) -> None:
        if setting.uuid.startswith("MIG-") or (gpu := self._find(setting.uuid)).mig_enabled:
            return  # MIG has neither setting
        if setting.compute_mode != setting.previous_compute_mode:
            with self._nvml(gpu, "put back the compute mode of", codes.UNSUPPORTED) as ask:
                # Any other mode is someone else's choice, made since.
                if ask("compute_mode") == setting.compute_mode:
                    ask("set_compute_mode", mode=setting.previous_compute_mode)
        if setting.time_slice:
            self._reset_time_slice(gpu)

    def destroy_instance(self, uuid: str, slot: Slot) -> None:
        action = f"destroy the MIG instance at memory slice {slot.start} of"
        with self._nvml(self._find(uuid), action) as ask:
            ask("destroy_instance", slot=slot.model_dump())

    def restore_mig_mode(self, mode: MigMode) -> None:
        """A GPU that is in use keeps its mode. If that is for a claim, its record says the same."""
        with self._nvml(self._find(mode.uuid), "put back the MIG mode of", {codes.IN_USE}) as ask:
            ask("set_mig_mode", enabled=mode.previous)

    @cached_property
    def _files(self) -> DriverFiles:
        return locate_driver(self._location)

    @cached_property
    def _gpus(self) -> dict[str, Gpu]:
        inventory, _ = read_inventory(self._files, self._location.host_root)
        return {gpu.uuid: gpu for gpu in inventory.gpus}

    def _find(self, uuid: str) -> Gpu:
        if uuid not in self._gpus:
            raise _not_restored(f"restore {uuid}", "the driver does not list it")
        return self._gpus[uuid]

    @contextmanager
    def _nvml(
        self, gpu: Gpu, action: str, harmless: Collection[int] = ()
    ) -> Iterator[Callable[..., Any]]:
        """Opens this GPU alone. An error whose code is `harmless` only ends the block."""
        create = partial(NvmlSession, self._files, self._location.host_root)
        with closing(start_session(create, lazily=True)) as session:

            def ask(operation: str, **arguments: object) -> Any:
                answer = session.child.request(
                    operation, index=gpu.index, uuid=gpu.uuid, **arguments
                )
                return answer.result(HANG_SECONDS)

            try:
                yield ask
            except NvmlCallError as error:
                if error.code == codes.IN_USE and error.code not in harmless:
                    remedy = "end it, which nvidia-smi helps to find, and run this again"
                    why = "a process is using it"
                    raise _not_restored(f"{action} {gpu.uuid}", why, remedy) from error
                if error.code not in harmless:
                    raise _not_restored(f"{action} {gpu.uuid}", error.text) from error
            except (ChildGoneError, TimeoutError) as error:
                raise _not_restored(f"{action} {gpu.uuid}", "NVML did not answer") from error

    def _reset_time_slice(self, gpu: Gpu) -> None:
        action = f"reset the time slice of {gpu.uuid}"
        program = self._files.require("nvidia-smi").local_path
        try:
            with tempfile.TemporaryDirectory() as links:
                result = subprocess.run(
                    [program, "compute-policy", "-i", gpu.uuid, "--set-timeslice", "0"],
                    env={**os.environ, **link_privately(self._files, Path(links))},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    errors="replace",
                    timeout=HANG_SECONDS,
                )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise _not_restored(action, f"nvidia-smi failed: {error}") from error
        if result.returncode not in (0, codes.NOT_SUPPORTED):
            raise _not_restored(action, " ".join(result.stdout.split()).rstrip("."))


def _not_restored(
    action: str,
    why: str,
    remedy: str = "run this again as root, or reboot the node, which resets every GPU",
) -> ProblemError:
    return ProblemError(RemovalReason.GPU_NOT_RESTORED, f"cannot {action}: {why}", remedy)
