"""The faults. Each takes the bench and a seeded Random, and returns False if it found no target."""

import contextlib
import os
import signal
import time

from tests.rig.cluster.cluster import DRIVER_NAMESPACE
from tests.rig.faults.bench import MPS_DAEMON, children
from tests.rig.faults.proxy import Failure
from tests.rig.gpu import NvmlCode


def api_errors(bench, random):
    status = random.choice([0, 429, 500, 503])
    bench.proxy.failure = Failure(status, random.randint(1, 6))


def lost_replies(bench, random):
    method = random.choice(["GET", "POST", "DELETE"])
    bench.proxy.failure = Failure(0, random.randint(1, 3), method=method, after_effect=True)


def api_outage(bench, random):
    with bench.proxy.down():
        time.sleep(random.uniform(0.5, 3))


def hanging_then_expired_watches(bench, random):
    bench.proxy.hang_watches()
    time.sleep(random.uniform(0, 1))
    bench.proxy.end_watches(expired=True)


def rotated_token(bench, random):
    bench.rotate_token()


def kubelet_restart(bench, random):
    bench.node.restart_kubelet()


def gpu_refusing_settings(bench, random):
    bench.node.gpus.fail("nvmlDeviceSetComputeMode", NvmlCode.UNKNOWN)
    time.sleep(random.uniform(0.5, 2))
    bench.node.gpus.clear_faults()


def killed_nvml_child(bench, random):
    return _kill_one([bench.process], "dra_driver.nvml.child")


def killed_mps_daemon(bench, random):
    return _kill_one(bench.node.mps_daemons(), MPS_DAEMON)


def deleted_mps_deployment(bench, random):
    for meta in (each["metadata"] for each in bench.api.list("deployments", DRIVER_NAMESPACE)):
        if meta.get("ownerReferences"):
            return bool(bench.api.delete("deployments", meta["name"], DRIVER_NAMESPACE))
    return False


def killed_plugin(bench, random):
    """Just before a side effect of a call; or, if the calls all wait, wherever it is."""
    with bench.fuse(random.randrange(20)):
        deadline = time.monotonic() + 3
        while bench.process.exit_code() is None and time.monotonic() < deadline:
            time.sleep(0.05)
    bench.restart()


def reboot(bench, random):
    bench.reboot()


def damaged_records(bench, random):
    bench.kill()
    for path in bench.records():
        data = path.read_bytes()
        path.write_bytes(random.choice([b"", data[: len(data) // 2], random.randbytes(64)]))
    bench.start()
    for path in bench.records("*.unreadable-*"):
        path.unlink()  # as an operator would, having looked at it


def api_server_restart(bench, random):
    bench.cluster.plane.stop_api_server()
    bench.cluster.plane.start_api_server()


def _kill_one(containers, words):
    for container in containers:
        for pid in children(container, words):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                return True
    return False


# While calls are in flight, with weights. The plugin's process must outlast these.
PASSING = {
    api_errors: 10,
    lost_replies: 4,
    api_outage: 2,
    hanging_then_expired_watches: 2,
    rotated_token: 1,
    kubelet_restart: 1,
    gpu_refusing_settings: 2,
    killed_nvml_child: 1,
    killed_mps_daemon: 4,
    deleted_mps_deployment: 4,
}
WITH_KILLS = PASSING | {killed_plugin: 16}
# While each GPU is held, and no call is in flight.
UPHEAVALS = (reboot, damaged_records, api_server_restart)
