"""Starting NVML children, and making sure that none is left behind."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dra_driver.driver_root import DriverFiles
from dra_driver.nvml.findings import GpuEvent
from dra_driver.nvml.reasons import NvmlReason
from dra_driver.nvml.session import HANG_SECONDS, START_SECONDS, NvmlSession, start_session
from dra_driver.problems import ProblemError

_MOST_STUCK_CHILDREN = 3


@dataclass(frozen=True)
class Timing:
    poll_seconds: float = 2.0
    # Between visits to GPUs that were let go; it doubles from `poll_seconds` up to this.
    longest_visit_gap_seconds: float = 30.0
    hang_seconds: float = HANG_SECONDS
    start_seconds: float = START_SECONDS


class Launcher:
    def __init__(self, host_root: Path, on_event: Callable[[GpuEvent], None] | None = None) -> None:
        self._host_root, self._on_event = host_root, on_event
        self._lock = threading.Lock()
        self._sessions: list[NvmlSession] = []
        self._closed = False

    def start(self, files: DriverFiles, timeout_seconds: float, *, lazily: bool) -> NvmlSession:
        return start_session(
            lambda: self._create(files), lazily=lazily, timeout_seconds=timeout_seconds
        )

    def close(self) -> None:
        """Ends every session, and so every wait on one."""
        with self._lock:
            self._closed = True
        for session in self._sessions:
            session.close()

    def _create(self, files: DriverFiles) -> NvmlSession:
        with self._lock:
            if self._closed:
                raise ProblemError(NvmlReason.NVML_FAILED, "the plugin is stopping", "try again")
            self._sessions = [s for s in self._sessions if not s.child.has_exited]
            # Each retry would add one more, until the plugin ran out of memory.
            if sum(not s.child.is_usable for s in self._sessions) >= _MOST_STUCK_CHILDREN:
                raise ProblemError(
                    NvmlReason.NVML_FAILED,
                    "processes that called NVML are stuck in the kernel, and cannot be killed",
                    "reboot the node",
                )
            self._sessions.append(NvmlSession(files, self._host_root, self._on_event))
            return self._sessions[-1]
