"""The driver's log format, without `logging`, which would be a tenth of a supervisor's memory."""

import json
import os
import time
from contextlib import suppress

_is_on = False


def turn_on() -> None:
    """Other programs use parts of the supervisor, and keep their stderr to themselves."""
    global _is_on
    _is_on = True


def info(message: str, **fields: object) -> None:
    _write("info", message, fields)


def warning(message: str) -> None:
    _write("warning", message, {})


def error(message: str) -> None:
    _write("error", message, {})


def _write(level: str, message: str, fields: dict[str, object]) -> None:
    if _is_on:
        seconds, milliseconds = divmod(time.time_ns() // 1_000_000, 1000)
        now = f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{milliseconds:03}+00:00"
        line = json.dumps({"time": now, "level": level, "message": message, **fields})
        with suppress(OSError):  # a log that nobody reads must not take the daemon down
            os.write(2, f"{line}\n".encode())
