"""A thread that does one job when woken, at intervals, and again after a failure."""

import logging
import threading
from collections.abc import Callable

from dra_driver.kube.client import backoff_seconds
from dra_driver.kube.errors import ApiError
from dra_driver.problems import ProblemError

log = logging.getLogger(__name__)


class Worker:
    """`job` may return the seconds after which it wants to run again, if sooner than usual."""

    def __init__(self, name: str, job: Callable[[], float | None], interval_seconds: float) -> None:
        self._job, self._interval_seconds = job, interval_seconds
        self._woken = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self, *_: object) -> None:
        self._woken.set()

    def stop(self) -> None:
        """Waits only briefly: every job is safe to cut off."""
        self._stopping = True
        self._woken.set()
        self._thread.join(timeout=2)

    def _run(self) -> None:
        failures, last_error = 0, ""
        while not self._stopping:
            try:
                pause = self._job() or self._interval_seconds
                failures, last_error = 0, ""
            except Exception as error:
                if type(error).__name__ != last_error:
                    unforeseen = not isinstance(error, ApiError | ProblemError)
                    name = self._thread.name
                    log.warning("%s failed, retrying: %s", name, error, exc_info=unforeseen)
                failures, last_error = failures + 1, type(error).__name__
                pause = backoff_seconds(failures)
            if self._woken.wait(pause):
                self._woken.clear()
