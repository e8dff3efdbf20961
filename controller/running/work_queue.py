"""A queue of names, each of which waits at most once and is worked on by at most one thread."""

import heapq
import threading
import time
from collections import OrderedDict


class WorkQueue:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: OrderedDict[str, None] = OrderedDict()
        self._active: set[str] = set()
        self._again: set[str] = set()  # added while active
        self._due: dict[str, float] = {}
        self._timers: list[tuple[float, str]] = []
        self._closed = False

    def add(self, name: str) -> None:
        with self._changed:
            self._add(name)

    def add_later(self, name: str, seconds: float) -> None:
        """Of several such calls for one name, the one that is due first counts."""
        due = time.monotonic() + seconds
        with self._changed:
            if due < self._due.get(name, float("inf")):
                self._due[name] = due
                heapq.heappush(self._timers, (due, name))
                self._changed.notify_all()

    def take(self) -> str | None:
        """Blocks. Call `done` after the work. None once the queue is closed."""
        with self._changed:
            while not self._closed:
                wait_seconds = self._fire_timers()
                if self._waiting:
                    name, _ = self._waiting.popitem(last=False)
                    self._active.add(name)
                    return name
                self._changed.wait(wait_seconds)
            return None

    def done(self, name: str) -> None:
        with self._changed:
            self._active.remove(name)
            if name in self._again:
                self._again.remove(name)
                self._add(name)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _add(self, name: str) -> None:
        if name in self._active:
            self._again.add(name)
        else:
            self._waiting[name] = None
            self._changed.notify()

    def _fire_timers(self) -> float | None:
        """Returns the time until the next one."""
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            due, name = heapq.heappop(self._timers)
            if self._due.get(name) == due:
                del self._due[name]
                self._add(name)
        return self._timers[0][0] - now if self._timers else None
