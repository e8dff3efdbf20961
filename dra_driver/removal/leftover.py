"""One thing that a cleanup found. Finding it changes nothing."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Leftover:
    name: str
    remove: Callable[[], object]
    kept_because: str = ""  # if not empty, `remove` must not be called


class StillInstalled(Exception):
    """The driver is running here, so what was found is not left over."""
