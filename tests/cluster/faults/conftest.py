"""The tests of a module share one node and one plugin, and each leaves them as it found them."""

import pytest

from tests.rig.faults.bench import Bench


@pytest.fixture(scope="module")
def shared_bench(shared_clusters):
    cluster = shared_clusters("1.34")
    if cluster.installed != ({}, ()):
        cluster.install()
    with Bench(cluster, carvable=True) as bench:
        yield bench


@pytest.fixture
def bench(shared_bench):
    bench, before = shared_bench, len(shared_bench.log())
    yield bench
    log = bench.log()[before:]
    print(log)
    bench.proxy.failure = None
    if bench.process.exit_code() is not None:
        bench.start()
    bench.release_all()
    bench.wait_until_clean()
    assert "Traceback" not in log
