"""The API server and the kubelet fail, and the plugin is told to stop."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dra_driver.names import DRIVER_NAME
from tests.rig.cluster.node import PLUGIN_FOLDER
from tests.rig.cluster.waiting import wait_for
from tests.rig.faults.kinds import KINDS, Holding
from tests.rig.faults.proxy import Failure
from tests.rig.kubelet.plugins import REGISTRY

PLAIN, MPS = Holding(KINDS["plain"]), Holding(KINDS["mps"])


def statuses(bench, claim):
    return [status for _, path, status in bench.proxy.requests if path.endswith(_name(claim))]


def _name(claim):
    return claim["metadata"]["name"]


def assert_watches_its_gpu_node(bench):
    name = bench.node.name
    wait_for(bench.node.status, "the GpuNode")
    bench.api.delete("gpunodes", name)
    wait_for(lambda: bench.node.status().get("ready"), "the GpuNode to be made again")


def test_an_outage_fails_new_prepares_within_their_deadline_and_nothing_exits(bench):
    old, new = bench.allocate(Holding(KINDS["time-sliced"], 1)), bench.allocate(PLAIN)
    assert bench.prepare(old) == ""

    with bench.proxy.down():
        assert bench.prepare(new, timeout_seconds=4).startswith("ApiServerUnavailable")
        assert 2 < len(statuses(bench, new)) < 12  # it retries, and backs off
        bench.restart()
        assert bench.unprepare(old) == ""
        assert bench.node.gpus.time_slice(1) == 0

    assert bench.prepare(new) == ""
    assert_watches_its_gpu_node(bench)
    bench.release(new)


@pytest.mark.parametrize(
    "failure",
    [Failure(429, 1, retry_after_seconds=1), Failure(500, 2), Failure(503, 2), Failure(0, 2)],
    ids=lambda failure: str(failure.status or "dropped"),
)
def test_a_passing_error_does_not_fail_a_prepare(bench, failure):
    claim, failures = bench.allocate(PLAIN), [failure.status] * failure.times
    failure.path, bench.proxy.failure = _name(claim), failure

    assert bench.prepare(claim) == ""

    assert statuses(bench, claim)[: len(failures) + 1] == [*failures, 200]
    bench.release(claim)


def test_a_create_whose_answer_is_lost_makes_one_daemon(bench):
    claim = bench.allocate(MPS)
    failure = Failure(times=1, path="/deployments", method="POST", after_effect=True)
    bench.proxy.failure = failure

    assert bench.prepare(claim) == ""

    assert failure.times == 0
    assert len(bench.node.mps_daemons()) == 1
    bench.release(claim)


def test_what_a_hanging_watch_missed_is_found_after_410_gone(bench):
    wait_for(lambda: len(bench.proxy.watches) >= 4 and bench.node.status(), "the watches")
    bench.proxy.hang_watches()
    bench.api.delete("gpunodes", bench.node.name)
    claim = bench.allocate(PLAIN)
    assert bench.prepare(claim) == bench.unprepare(claim) == ""

    bench.proxy.end_watches(expired=True)

    wait_for(lambda: bench.node.status().get("ready"), "the GpuNode to be made again")


def test_a_rotated_token_is_read_as_soon_as_the_old_one_is_refused(bench):
    claim = bench.allocate(PLAIN)
    bench.rotate_token()

    assert bench.prepare(claim) == ""

    assert 401 in [status for _, _, status in bench.proxy.requests]
    bench.release(claim)


def test_the_plugin_registers_again_after_a_kubelet_restart_or_a_removed_socket(bench):
    def registrations():
        return bench.log().count("registered with the kubelet")

    def remove_sockets():
        bench.node.path(f"{PLUGIN_FOLDER}/dra.sock").unlink()
        bench.node.path(f"{REGISTRY}/{DRIVER_NAME}-reg.sock").unlink()

    process = bench.process
    bench.node.dra()
    for mishap in (bench.node.restart_kubelet, remove_sockets):
        before = registrations()
        mishap()
        wait_for(lambda before=before: registrations() > before, "a new registration")
        bench.delete_pod(bench.run_pod(bench.allocate(PLAIN)))
    assert process.exit_code() is None


def test_sigterm_lets_a_call_in_flight_finish_and_a_new_image_leaves_its_daemon_alone(bench):
    claim = bench.allocate(MPS)
    with ThreadPoolExecutor(1) as pool:
        with bench.daemons_held():
            call = pool.submit(bench.prepare, claim)
            wait_for(lambda: bench.node.gpus.compute_mode(0), "the prepare to be under way")
            bench.terminate()
            wait_for(lambda: not bench.is_serving(), "the plugin to refuse new calls")

        assert call.result() == ""

    assert bench.wait_for_exit() == 0
    daemons = bench.node.mps_daemons()
    bench.start(IMAGE_NAME="gpu-dra-driver:next")
    assert bench.prepare(claim) == ""
    assert bench.node.mps_daemons() == daemons
    bench.release(claim)
