"""What the controller tells Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from controller.nodes.view import ClusterView

_PREFIX = "gpu_dra_controller"


class Metrics:
    def __init__(
        self, view: ClusterView, leads: Callable[[], bool], queue_length: Callable[[], int]
    ) -> None:
        self.registry = registry = CollectorRegistry()
        self.duration = Histogram(
            f"{_PREFIX}_reconcile_duration_seconds",
            "Time to bring one node's slices up to date.",
            registry=registry,
        )
        self.errors = Counter(
            f"{_PREFIX}_errors", "Failed updates of a node.", ["reason"], registry=registry
        )
        leader = Gauge(f"{_PREFIX}_leader", "1 while it holds the Lease.", registry=registry)
        leader.set_function(leads)
        queue = Gauge(f"{_PREFIX}_queue_length", "Nodes that wait for work.", registry=registry)
        queue.set_function(queue_length)
        devices = Gauge(
            f"{_PREFIX}_devices",
            "Devices in the cluster's slices that take claims, and GPUs or MIG devices with a "
            "fault. Every replica reports the same.",
            ["state"],
            registry=registry,
        )
        devices.labels("offered").set_function(view.count_offered)
        devices.labels("unhealthy").set_function(view.count_faulty)
