"""Reading facts one at a time, so that each failure costs only its own."""

from collections.abc import Callable
from typing import Any

import pynvml

from dra_driver.nvml import codes

Json = dict[str, Any]


def failure(error: Any) -> Json:
    return {"code": error.value, "text": str(error)}


class Reading:
    """Collects what could not be read. A lost GPU or driver ends the reading instead."""

    def __init__(self) -> None:
        self.gaps: list[Json] = []

    def get(self, subject: str, call: Callable[..., Any], *arguments: object) -> Any:
        """None where it failed; that is no gap if the GPU or NVML simply has no such fact."""
        try:
            return call(*arguments)
        except pynvml.NVMLError as error:
            if error.value not in codes.UNSUPPORTED:
                self.note(subject, error)
            return None

    def note(self, subject: str, error: Any) -> None:
        if error.value == codes.GPU_IS_LOST or error.value in codes.DRIVER_WIDE:
            raise error
        self.gaps.append({"subject": subject, **failure(error)})
