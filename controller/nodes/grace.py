"""How long a node whose plugin is silent keeps its slices."""

import threading


class GracePeriods:
    """Time passes only by `advance`, which its owner calls only while the API server answers."""

    def __init__(self, length_seconds: float) -> None:
        self._length_seconds = length_seconds
        self._left_seconds: dict[str, float] = {}
        self._lock = threading.Lock()

    def is_over(self, node_name: str) -> bool:
        """The first call starts the node's period."""
        with self._lock:
            return self._left_seconds.setdefault(node_name, self._length_seconds) <= 0

    def cancel(self, node_name: str) -> None:
        with self._lock:
            self._left_seconds.pop(node_name, None)

    def cancel_all(self) -> None:
        with self._lock:
            self._left_seconds.clear()

    def advance(self, seconds: float) -> list[str]:
        """Returns the nodes whose period ends with this step."""
        with self._lock:
            running = [name for name, left in self._left_seconds.items() if left > 0]
            for name in running:
                self._left_seconds[name] -= seconds
            return [name for name in running if self._left_seconds[name] <= 0]
