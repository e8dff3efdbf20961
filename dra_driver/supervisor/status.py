"""The folder through which a supervisor tells the plugin how its daemon is.

"Running" and "ready" are locks, not file contents, so they end with the supervisor however it
dies. `status.json` holds what must outlive it.
"""

import fcntl
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from dra_driver.problems import Problem
from dra_driver.supervisor.marks import READY, RUNNING, is_held

_RECORD = "status.json"


@dataclass(frozen=True)
class DaemonStatus:
    running: bool = False  # a supervisor holds the folder
    ready: bool = False  # the daemon answers, and its limits read back
    problem: Problem | None = None  # why it last failed; kept after it recovers
    restarts: int = 0  # of the daemon, also across supervisors
    multi_user: bool = False  # in force, not just asked for


def read_status(status_directory: Path) -> DaemonStatus:
    """Never raises: a missing folder or a damaged record reads as one not yet written."""
    # The record is written before the ready mark is taken, so read them the other way round.
    ready = is_held(status_directory / READY)
    running = ready or is_held(status_directory / RUNNING)
    try:
        record = json.loads((status_directory / _RECORD).read_bytes())
        problem = record.get("problem")
        return DaemonStatus(
            running=running,
            ready=ready,
            problem=problem and Problem(problem["reason"], problem["message"], problem["remedy"]),
            restarts=int(record["restarts"]),
            multi_user=bool(record["multiUser"]),
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return DaemonStatus(running=running, ready=ready)


class StatusWriter:
    """The supervisor's side of the folder."""

    def __init__(self, status_directory: Path) -> None:
        status_directory.mkdir(parents=True, exist_ok=True)
        self._directory = status_directory
        self._running = os.open(status_directory / RUNNING, os.O_RDWR | os.O_CREAT, 0o600)
        self._ready = os.open(status_directory / READY, os.O_RDWR | os.O_CREAT, 0o600)

    def try_to_own(self) -> bool:
        """False while another supervisor has the folder. Nothing else may be called till True."""
        try:
            fcntl.flock(self._running, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def set_ready(self, ready: bool) -> None:
        fcntl.flock(self._ready, fcntl.LOCK_EX if ready else fcntl.LOCK_UN)

    def record(self, *, problem: Problem | None, restarts: int, multi_user: bool) -> None:
        record = {
            "problem": problem and asdict(problem),
            "restarts": restarts,
            "multiUser": multi_user,
        }
        draft = self._directory / f"{_RECORD}.new"
        draft.write_text(json.dumps(record))
        draft.replace(self._directory / _RECORD)

    def close(self) -> None:
        os.close(self._ready)
        os.close(self._running)
