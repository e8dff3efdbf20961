"""Sleeping until it is time, a child has exited, or we are told to stop."""

import os
import select
import signal
import time
from collections.abc import Callable


class Signals:
    def __init__(self) -> None:
        self.stopping = False
        self._wakeups, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, self._handle)

    def sleep(self, seconds: float, until: Callable[[], bool]) -> None:
        """`until` is asked first, and again after each signal."""
        deadline = time.monotonic() + seconds
        while not until() and (left := deadline - time.monotonic()) > 0:
            if select.select([self._wakeups], [], [], left)[0]:
                os.read(self._wakeups, 4096)

    def _handle(self, number: int, _frame: object) -> None:
        if number != signal.SIGCHLD:
            self.stopping = True
