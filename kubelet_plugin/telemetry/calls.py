"""Metrics of the kubelet's calls, under the names that NVIDIA's driver gives them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from dra_driver.names import DRIVER_NAME

_OPERATIONS = ("prepare", "unprepare")
# From a plain claim to the kubelet's deadline.
_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 45)


class CallMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        labels = ("driver", "operation")
        total = Counter("nvidia_dra_requests", "Calls by the kubelet.", labels, registry=registry)
        in_flight = Gauge(
            "nvidia_dra_requests_inflight", "Calls not yet answered.", labels, registry=registry
        )
        duration = Histogram(
            "nvidia_dra_request_duration_seconds",
            "Time to answer a call.",
            labels,
            buckets=_BUCKETS,
            registry=registry,
        )
        self._series = {
            it: (
                total.labels(DRIVER_NAME, it),
                in_flight.labels(DRIVER_NAME, it),
                duration.labels(DRIVER_NAME, it),
            )
            for it in _OPERATIONS
        }
        self._errors = {
            it: Counter(
                f"nvidia_dra_node_{it}_errors",
                f"Claims that failed to {it}, by reason.",
                ("driver", "error_type"),
                registry=registry,
            )
            for it in _OPERATIONS
        }

    @contextmanager
    def call(self, operation: str) -> Iterator[None]:
        total, in_flight, duration = self._series[operation]
        total.inc()
        in_flight.inc()
        started = time.monotonic()
        try:
            yield
        finally:
            duration.observe(time.monotonic() - started)
            in_flight.dec()

    def failed(self, operation: str, reason: str) -> None:
        self._errors[operation].labels(DRIVER_NAME, reason).inc()
