"""What a claim costs in API calls and durable writes, so that neither can creep."""

import re
from urllib.parse import parse_qs, urlsplit

import pytest

from dra_driver.names import DAEMON_LABEL, NODE_LABEL
from tests.rig.cluster.cluster import DRIVER_NAMESPACE
from tests.rig.cluster.node import PLUGIN_FOLDER
from tests.rig.cluster.waiting import wait_for
from tests.rig.faults.bench import Bench
from tests.rig.faults.kinds import KINDS, Holding
from tests.rig.fetch.cache import CHECKOUT

READ_CLAIM = ["GET resourceclaims"]
DURABLE_WRITE = ["fsync file", "fsync folder"]
_API_PATH = re.compile(r"(?:/api|/apis/[^/]+)/[^/]+(?:/namespaces/([^/]+))?/([^/]+)(/.+)?")


@pytest.fixture(scope="module")
def counted_bench(shared_clusters):
    cluster = shared_clusters("1.34")
    if cluster.installed != ({}, ()):
        cluster.install()
    with Bench(cluster) as bench:
        restart_counting(bench)
        yield bench


@pytest.fixture
def bench(counted_bench):
    yield counted_bench
    counted_bench.release_all()
    counted_bench.node.wait_until_clean()


def restart_counting(bench):
    bench.kill()
    bench.start(PYTHONPATH=str(CHECKOUT / "tests/bench/counting"))
    # The first call also asks which version of the API is served.
    first = bench.allocate(Holding(KINDS["plain"]))
    assert bench.prepare(first) == ""
    bench.release(first)


def costs(bench, call, claim):
    before = len(bench.log())
    assert call(claim) == ""
    return [
        f"{verb} {found[2] if (found := _API_PATH.fullmatch(urlsplit(what).path)) else what}"
        for verb, what in re.findall(r"(?m)^cost: (\S+) (.*)$", bench.log()[before:])
    ]


def test_a_plain_claim_costs_one_read_and_one_durable_write(bench):
    claim = bench.allocate(Holding(KINDS["plain"]))

    assert costs(bench, bench.prepare, claim) == READ_CLAIM + DURABLE_WRITE
    assert costs(bench, bench.prepare, claim) == READ_CLAIM
    assert costs(bench, bench.unprepare, claim) == []


def test_an_mps_claim_records_its_intent_and_its_success_and_creates_two_objects(bench):
    spent = costs(bench, bench.prepare, bench.allocate(Holding(KINDS["mps"])))

    start = ["GET deployments", "POST deployments", "POST poddisruptionbudgets"]
    # A daemon that is slow to start is looked at every two seconds.
    looks = ["GET deployments", "GET pods"] * spent.count("GET pods")
    assert spent == READ_CLAIM + DURABLE_WRITE + start + looks + DURABLE_WRITE


def test_joining_a_running_daemon_costs_no_more_api_calls_than_a_plain_claim(bench):
    first, second = (bench.allocate(Holding(KINDS["mps-half"], part=part)) for part in (1, 2))
    assert bench.prepare(first) == ""

    assert costs(bench, bench.prepare, second) == READ_CLAIM + DURABLE_WRITE * 2


def test_a_plugin_never_lists_or_watches_beyond_its_own_node(bench):
    bench.proxy.requests = []
    restart_counting(bench)
    claim = bench.allocate(Holding(KINDS["mps"]))
    assert bench.prepare(claim) == ""
    (daemon,) = bench.node.path(f"{PLUGIN_FOLDER}/daemons").iterdir()
    assert bench.unprepare(claim) == ""
    wait_for(lambda: len(bench.proxy.watches) >= 4, "the plugin's watches")

    listed = {}
    for method, path, _ in bench.proxy.requests:
        url = urlsplit(path)
        if method == "GET" and (found := _API_PATH.fullmatch(url.path)) and not found[3]:
            query = parse_qs(url.query)
            selectors = (*query.get("fieldSelector", ()), *query.get("labelSelector", ()))
            listed.setdefault(found[2], set()).add((found[1], ",".join(selectors)))
    name, of_daemon = bench.node.name, (DRIVER_NAMESPACE, f"{DAEMON_LABEL}={daemon.name}")
    assert listed == {
        "nodes": {(None, f"metadata.name={name}")},
        "gpunodes": {(None, f"metadata.name={name}")},
        "pods": {(None, f"spec.nodeName={name}"), of_daemon},
        "deployments": {(DRIVER_NAMESPACE, f"{NODE_LABEL}={name}")},
        "replicasets": {of_daemon},
    }
