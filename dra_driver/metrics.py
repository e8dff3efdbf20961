"""The HTTP endpoint that Prometheus scrapes."""

from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, ProcessCollector
from prometheus_client import generate_latest as render

from dra_driver.probes import Reply, serve_http
from dra_driver.settings import MetricsEndpoint


@contextmanager
def serve_metrics(endpoint: MetricsEndpoint | None, registry: CollectorRegistry) -> Iterator[None]:
    """Serves for the length of the `with` block. With no endpoint it serves nothing."""
    if endpoint is None:
        yield
        return
    ProcessCollector(registry=registry)
    routes = {endpoint.path: lambda: Reply(200, render(registry), CONTENT_TYPE_PLAIN_0_0_4)}
    with serve_http(endpoint.address, endpoint.port, routes):
        yield
