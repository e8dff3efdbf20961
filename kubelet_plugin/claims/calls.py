"""The deadline and the cancellation of one call, and locks that respect both."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dra_driver.problems import ProblemError
from kubelet_plugin.reasons import ClaimReason


@dataclass(frozen=True, eq=False)
class Call:
    deadline: float  # a time.monotonic() value
    cancelled: threading.Event = field(default_factory=threading.Event)

    @classmethod
    def lasting(cls, seconds: float) -> "Call":
        return cls(time.monotonic() + seconds)

    @property
    def remaining_seconds(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def within(self, seconds: float) -> "Call":
        return Call(min(self.deadline, time.monotonic() + seconds), self.cancelled)

    def sleep(self, seconds: float) -> None:
        self.cancelled.wait(seconds)
        self.check()

    def check(self) -> None:
        if self.cancelled.is_set():
            raise ProblemError(
                ClaimReason.CANCELLED,
                "the claim was unprepared while it was still being prepared",
                "nothing needs doing",
            )


class Busy(ProblemError):
    pass


class Locks:
    """One lock for each name. Take a claim's before a GPU's, and a GPU's before an effect's."""

    def __init__(self) -> None:
        self._held: set[str] = set()
        self._freed = threading.Condition()

    @contextmanager
    def hold(self, kind: str, names: Iterable[str], call: Call) -> Iterator[None]:
        """All at once, so that two callers cannot each hold half."""
        keys = {f"{kind} {name}" for name in names}
        with self._freed:
            if not self._freed.wait_for(
                lambda: self._held.isdisjoint(keys), call.remaining_seconds
            ):
                raise Busy(
                    ClaimReason.BUSY,
                    f"another call is still working on {min(self._held & keys)}",
                    "the kubelet tries again by itself",
                )
            self._held |= keys
        try:
            yield
        finally:
            with self._freed:
                self._held -= keys
                self._freed.notify_all()


class PreparesInFlight:
    """Lets an unprepare stop the prepares that came before it, running or still queued."""

    def __init__(self) -> None:
        self._calls: dict[Call, str] = {}

    @contextmanager
    def track(self, uid: str, call: Call) -> Iterator[None]:
        self._calls[call] = uid
        try:
            yield
        finally:
            del self._calls[call]

    def cancel(self, uid: str) -> None:
        for call, its_uid in self._calls.copy().items():
            if its_uid == uid:
                call.cancelled.set()
