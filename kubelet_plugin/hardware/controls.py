"""Reading and changing a GPU's compute mode and time slice."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from dra_driver.driver_root import DriverFiles, link_privately
from dra_driver.nvml import codes
from dra_driver.nvml.findings import Look
from dra_driver.nvml.modes import ComputeMode
from dra_driver.nvml.process import ChildGoneError, NvmlCallError
from dra_driver.nvml.session import NvmlSession
from dra_driver.nvml.verdict import KERNEL_LOG, RESET
from dra_driver.problems import ProblemError
from kubelet_plugin.hardware.launcher import Launcher, Timing
from kubelet_plugin.hardware.reasons import HardwareReason
from kubelet_plugin.hardware.tracker import Tracker
from kubelet_plugin.hardware.watcher import Watcher

_LINKS_PREFIX = ".nvidia-smi-"


class Controls:
    """Takes no lock, so a call that hangs holds up no other."""

    def __init__(
        self,
        host_root: Path,
        state_folder: Path,
        tracker: Tracker,
        watcher: Watcher,
        timing: Timing,
        on_hang: Callable[[], None],
    ) -> None:
        self._state_folder, self._tracker, self._watcher = state_folder, tracker, watcher
        self._timing, self._on_hang = timing, on_hang
        self._launcher = Launcher(host_root)
        for left_by_a_crash in state_folder.glob(f"{_LINKS_PREFIX}*"):
            shutil.rmtree(left_by_a_crash, ignore_errors=True)

    def close(self) -> None:
        self._launcher.close()

    def compute_mode(self, files: DriverFiles, uuid: str) -> ComputeMode | None:
        if self._is_under_mig(uuid):
            return None
        try:
            return ComputeMode(self._call(files, uuid, "compute_mode"))
        except NvmlCallError as error:
            if error.code in codes.UNSUPPORTED:
                return None
            raise _refusal(f"read the compute mode of {uuid}", error.code, error.text) from error

    def set_compute_mode(self, files: DriverFiles, uuid: str, mode: ComputeMode) -> bool:
        if self._is_under_mig(uuid):
            return False
        try:
            self._call(files, uuid, "set_compute_mode", mode=int(mode))
        except NvmlCallError as error:
            if error.code in codes.UNSUPPORTED:
                return False
            action = f"set the compute mode of {uuid} to {mode.name}"
            raise _refusal(action, error.code, error.text) from error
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
            raise _refusal(action, codes.GPU_IS_LOST if gone else code, text)

    def _is_under_mig(self, uuid: str) -> bool:
        look = self._tracker.roster.looks.get(uuid)
        return look.gpu.mig_enabled if look else uuid.startswith("MIG-")

    def _call(self, files: DriverFiles, uuid: str, operation: str, **arguments: object) -> Any:
        roster, watch = self._tracker.roster, self._watcher.watch
        index = roster.index_of(uuid)
        arguments |= {"index": index, "uuid": uuid}
        if watch and index in watch.indices and watch.session.driver.count == roster.count:
            # Each call can be repeated, should the watcher replace its child just now.
            with suppress(ChildGoneError):
                return self._ask(watch.session, operation, arguments)
        with closing(self._launcher.start(files, self._timing.hang_seconds, lazily=True)) as own:
            if own.driver.count != roster.count:
                arguments["index"] = self._find(own, uuid)
            if arguments["index"] is None:
                raise NvmlCallError(codes.GPU_IS_LOST, "the driver does not list this GPU")
            try:
                return self._ask(own, operation, arguments)
            except ChildGoneError as error:
                raise NvmlCallError(codes.UNKNOWN, f"NVML failed: {error}") from error

    def _find(self, session: NvmlSession, uuid: str) -> int | None:
        """For the moment after a GPU has come or gone, when the roster's indices are stale."""
        survey = session.survey(range(session.driver.count), self._timing.hang_seconds)
        for index, result in survey.results.items():
            if isinstance(result, Look) and result.gpu.uuid == uuid:
                return index
        return None

    def _ask(self, session: NvmlSession, operation: str, arguments: dict[str, object]) -> Any:
        try:
            return session.child.request(operation, **arguments).result(self._timing.hang_seconds)
        except TimeoutError:
            # Left alive, the call might still take effect, after its claim has been undone.
            session.close()
            self._on_hang()
            raise NvmlCallError(codes.HUNG, self._silence) from None

    def _run_smi(self, files: DriverFiles, *arguments: str) -> tuple[int, str]:
        """For what NVML has no call. Its exit status is mostly an NVML code."""
        program = files.require("nvidia-smi").local_path
        try:
            with tempfile.TemporaryDirectory(prefix=_LINKS_PREFIX, dir=self._state_folder) as links:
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
            return codes.HUNG, self._silence
        return process.returncode, " ".join(output.split())[:300].rstrip(".")

    @property
    def _silence(self) -> str:
        return f"no answer within {self._timing.hang_seconds:g} s"


def _refusal(action: str, code: int, text: str) -> ProblemError:
    message = f"cannot {action}: {text}"
    if code in (codes.GPU_IS_LOST, codes.RESET_REQUIRED):
        return ProblemError(HardwareReason.GPU_UNREACHABLE, message, RESET)
    remedy = {
        codes.NO_PERMISSION: "run the plugin as root in a privileged container",
        codes.NOT_SUPPORTED: "this GPU has no such setting, so remove it from the claim's config",
    }.get(code, KERNEL_LOG)
    return ProblemError(HardwareReason.GPU_SETTING_FAILED, message, remedy)
