"""One cluster for each Kubernetes version, shared by the tests. Each test brings its own nodes."""

import contextlib
import itertools
import os

import pytest

from tests.rig.cluster.api import ApiError
from tests.rig.cluster.cluster import NEEDS_ROOT, Cluster

# The newer cluster has the gates for device health in a pod's status, and for shares of any size.
_GATES = {"ResourceHealthStatus": True, "DRAConsumableCapacity": True}
SHARED_OPTIONS = {"1.33": {}, "1.34": {"feature_gates": _GATES}}
_numbers = itertools.count(1)


@pytest.fixture(scope="session")
def needs_root():
    if os.geteuid():
        pytest.skip(NEEDS_ROOT)


@pytest.fixture(scope="session")
def shared_clusters(needs_root):
    started = {}
    with contextlib.ExitStack() as stack:

        def get(version):
            if version not in started:
                started[version] = stack.enter_context(Cluster(version, **SHARED_OPTIONS[version]))
            return started[version]

        yield get


@pytest.fixture
def k8s():
    """The version of `cluster`. Override it with `@pytest.mark.parametrize("k8s", [...])`."""
    return "1.34"


@pytest.fixture
def cluster(shared_clusters, k8s):
    """A cluster with the chart's default values in force, no GPU node, and a new namespace."""
    cluster = shared_clusters(k8s)
    if cluster.installed != ({}, ()):
        cluster.install()
    cluster.namespace = cluster.plane.create_namespace(f"test-{next(_numbers)}")
    yield cluster
    for node in [node for node in cluster.nodes.values() if node is not cluster.system]:
        cluster.remove_node(node)
    cluster.api.delete("pods", None, cluster.namespace, gracePeriodSeconds=0)
    # The finalizer of an allocated claim would outlast the test, and stop the next uninstall.
    for claim in cluster.api.list("resourceclaims", cluster.namespace):
        name, released = claim["metadata"]["name"], {"metadata": {"finalizers": None}}
        cluster.api.delete("resourceclaims", name, cluster.namespace)
        with contextlib.suppress(ApiError):
            cluster.api.patch("resourceclaims", name, released, cluster.namespace)
    cluster.api.delete("namespaces", cluster.namespace)


@pytest.fixture
def node(cluster):
    """A GKE Ubuntu node with one A100, on offer."""
    return cluster.add_node()


@pytest.fixture
def private_cluster(needs_root, request):
    """Start a Cluster for this test alone, to stop its API server or to set feature gates."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            request.node.private_cluster = stack.enter_context(Cluster(*arguments, **options))
            return request.node.private_cluster

        yield start


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when != "teardown":
        cluster = getattr(item, "private_cluster", None) or item.funcargs.get("cluster")
        if isinstance(cluster, Cluster):
            report.sections.append(("cluster", cluster.report()))
    return report
