"""Putting a GPU's settings back with no plugin running."""

import os
import subprocess
import tempfile
from contextlib import closing
from functools import cached_property
from pathlib import Path

from dra_driver.driver_root import DriverFiles, DriverLocation, link_privately, locate_driver
from dra_driver.models.inventory import Gpu
from dra_driver.models.prepared import GpuSetting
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
        gpu = self._gpus.get(setting.uuid)
        if gpu is None and not setting.uuid.startswith("MIG-"):
            raise _not_restored(setting.uuid, "the driver does not list it")
        if gpu is None or gpu.mig_enabled:
            return  # MIG has neither setting
        if setting.compute_mode != setting.previous_compute_mode:
            self._restore_compute_mode(gpu, setting)
        if setting.time_slice:
            self._reset_time_slice(gpu)

    @cached_property
    def _files(self) -> DriverFiles:
        return locate_driver(self._location)

    @cached_property
    def _gpus(self) -> dict[str, Gpu]:
        inventory, _ = read_inventory(self._files, self._location.host_root)
        return {gpu.uuid: gpu for gpu in inventory.gpus}

    def _restore_compute_mode(self, gpu: Gpu, setting: GpuSetting) -> None:
        session = start_session(lambda: NvmlSession(self._files, self._location.host_root))
        with closing(session):
            try:
                asked = session.child.request("compute_mode", index=gpu.index, uuid=gpu.uuid)
                # Any other mode is someone else's choice, made since.
                if asked.result(HANG_SECONDS) == setting.compute_mode:
                    mode = setting.previous_compute_mode
                    session.child.request(
                        "set_compute_mode", index=gpu.index, uuid=gpu.uuid, mode=mode
                    ).result(HANG_SECONDS)
            except NvmlCallError as error:
                if error.code not in codes.UNSUPPORTED:
                    raise _not_restored(gpu.uuid, error.text) from error
            except (ChildGoneError, TimeoutError) as error:
                raise _not_restored(gpu.uuid, "NVML did not answer") from error

    def _reset_time_slice(self, gpu: Gpu) -> None:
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
            raise _not_restored(gpu.uuid, f"nvidia-smi failed: {error}") from error
        if result.returncode not in (0, codes.NOT_SUPPORTED):
            raise _not_restored(gpu.uuid, " ".join(result.stdout.split()).rstrip("."))


def _not_restored(uuid: str, why: str) -> ProblemError:
    return ProblemError(
        RemovalReason.GPU_NOT_RESTORED,
        f"cannot put back the settings of {uuid}: {why}",
        "run this again as root, or reboot the node, which resets every GPU",
    )
