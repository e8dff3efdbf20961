"""The pod's exec probes. Each is a new Python process, so this imports very little."""

import os

from dra_driver.supervisor.daemon.greeting import greeter_of
from dra_driver.supervisor.marks import PRIVATE_FOLDER, READY, RUNNING, is_held

_TIMEOUT_SECONDS = 5.0


def probe(pipe_directory: str, status_directory: str, *, live: bool) -> str | None:
    """What is wrong, or None. `live` lets a daemon pass that is being started or stopped."""
    ready_mark = os.path.join(status_directory, READY)
    if is_held(ready_mark):
        silence = _ask(pipe_directory, status_directory)
        if not silence or is_held(ready_mark):
            return silence
    if not is_held(os.path.join(status_directory, RUNNING)):
        return f"the MPS supervisor is not running{_last_problem(status_directory)}"
    return None if live else f"the MPS control daemon is not ready{_last_problem(status_directory)}"


def _ask(pipe_directory: str, status_directory: str) -> str | None:
    if greeter_of(pipe_directory, _TIMEOUT_SECONDS) is not None:
        return None
    from dra_driver.supervisor.daemon.control import BusyError, Control, ControlError

    if os.path.islink(os.path.join(pipe_directory, "control_privileged")) or os.path.islink(
        os.path.join(pipe_directory, "control")
    ):
        return "a socket of the MPS control daemon has been replaced by a link"
    programs = os.path.join(status_directory, PRIVATE_FOLDER, "bin")
    try:
        Control({"PATH": programs}, pipe_directory, _TIMEOUT_SECONDS).send()
    except ControlError as error:
        return None if isinstance(error, BusyError) else f"the MPS control daemon {error}"
    return None


def _last_problem(status_directory: str) -> str:
    from pathlib import Path

    from dra_driver.supervisor.status import read_status

    problem = read_status(Path(status_directory)).problem
    return f"; its last failure was {problem}" if problem else ""
