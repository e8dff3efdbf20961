"""Reading and changing a GPU's compute mode and time slice."""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from dra_driver.driver_root import DriverFiles, link_privately
from dra_driver.nvml import codes
from dra_driver.nvml.modes import ComputeMode
from dra_driver.nvml.process import NvmlCallError
from dra_driver.nvml.session import silence
from dra_driver.nvml.verdict import KERNEL_LOG, RESET
from dra_driver.problems import ProblemError
from kubelet_plugin.hardware.access import Access
from kubelet_plugin.hardware.launcher import Timing
from kubelet_plugin.hardware.reasons import HardwareReason
from kubelet_plugin.hardware.tracker import Tracker

_LINKS_PREFIX = ".nvidia-smi-"
_SPARE = 1000  # blocks, and inodes


class Controls:
    def __init__(
        self, state_folder: Path, tracker: Tracker, access: Access, timing: Timing
    ) -> None:
        self._state_folder, self._tracker = state_folder, tracker
        self._access, self._timing = access, timing
        for left_by_a_crash in state_folder.glob(f"{_LINKS_PREFIX}*"):
            shutil.rmtree(left_by_a_crash, ignore_errors=True)

    def compute_mode(self, files: DriverFiles, uuid: str) -> ComputeMode | None:
        if self._is_under_mig(uuid):
            return None
        try:
            return ComputeMode(self._access.call(files, uuid, "compute_mode"))
        except NvmlCallError as error:
            if error.code in codes.UNSUPPORTED:
                return None
            raise refusal(f"read the compute mode of {uuid}", error.code, error.text) from error

    def set_compute_mode(self, files: DriverFiles, uuid: str, mode: ComputeMode) -> bool:
        if self._is_under_mig(uuid):
            return False
        try:
            self._access.call(files, uuid, "set_compute_mode", mode=int(mode))
        except NvmlCallError as error:
            if error.code in codes.UNSUPPORTED:
                return False
            action = f"set the compute mode of {uuid} to {mode.name}"
            raise refusal(action, error.code, error.text) from error
        return True

    def set_time_slice(self, files: DriverFiles, uuid: str, level: int) -> None:
        if self._is_under_mig(uuid):
            return
        code, text = self._run_smi(
            files, "compute-policy", "-i", uuid, "--set-timeslice", str(level)
        )
        # A GPU that has no such setting is at its default already.
        if code and not (code == codes.NOT_SUPPORTED and level == 0):
            gone = self._tracker.roster.index_of(uuid) is None
            action = f"set the time slice of {uuid}"
            raise refusal(action, codes.GPU_IS_LOST if gone else code, text)

    def _is_under_mig(self, uuid: str) -> bool:
        look = self._tracker.roster.looks.get(uuid)
        return look.gpu.mig_enabled if look else uuid.startswith("MIG-")

    def _run_smi(self, files: DriverFiles, *arguments: str) -> tuple[int, str]:
        """For what NVML has no call. Its exit status is mostly an NVML code."""
        program = files.require("nvidia-smi").local_path
        try:
            with self._folder_for_links() as links:
                process = subprocess.Popen(
                    [program, *arguments],
                    env={**os.environ, **link_privately(files, Path(links))},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    errors="replace",
                )
                output, _ = process.communicate(timeout=self._timing.hang_seconds)
        except OSError as error:
            return codes.UNKNOWN, f"nvidia-smi cannot run: {error}"
        except subprocess.TimeoutExpired:
            process.kill()
            # Bounded, as a process that is stuck in the kernel does not die.
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=1)
            return codes.HUNG, silence(self._timing.hang_seconds)
        return process.returncode, " ".join(output.split())[:300].rstrip(".")

    def _folder_for_links(self) -> tempfile.TemporaryDirectory[str]:
        """In memory once the node's disk runs short, which must not keep a GPU from being reset."""
        disk = os.statvfs(self._state_folder)
        short = disk.f_bavail < _SPARE or (disk.f_files and disk.f_favail < _SPARE)
        parent = "/dev/shm" if short else self._state_folder
        return tempfile.TemporaryDirectory(prefix=_LINKS_PREFIX, dir=parent)


def refusal(action: str, code: int, text: str) -> ProblemError:
    message = f"cannot {action}: {text}"
    if code in (codes.GPU_IS_LOST, codes.RESET_REQUIRED):
        return ProblemError(HardwareReason.GPU_UNREACHABLE, message, RESET)
    remedy = {
        codes.NO_PERMISSION: "run the plugin as root in a privileged container",
        codes.NOT_SUPPORTED: "this GPU has no such setting, so remove it from the claim's config",
    }.get(code, KERNEL_LOG)
    return ProblemError(HardwareReason.GPU_SETTING_FAILED, message, remedy)
