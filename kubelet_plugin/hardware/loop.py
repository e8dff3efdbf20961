"""A thread that repeats one step."""

import logging
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0
_JOIN_SECONDS = 5.0


class Loop:
    """`step` returns the seconds until it should run again, or None to wait for `wake`."""

    def __init__(self, name: str, step: Callable[[], float | None]) -> None:
        self._step = step
        self._woken = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join(_JOIN_SECONDS)

    def _run(self) -> None:
        while not self._stopping:
            try:
                pause_seconds = self._step()
            except Exception:
                log.exception("%s failed, and will try again", self._thread.name)
                pause_seconds = _RETRY_SECONDS
            self._woken.wait(pause_seconds)
            self._woken.clear()
