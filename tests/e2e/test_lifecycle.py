"""What happens to a node while an MPS pod runs on it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.driver import TAGS, eventually, is_ready, on_nodes
from tests.e2e.tenant import container, mps_example, whole_gpu_pod
from tests.rig.vm.node import NAME

pytestmark = on_nodes("talos-1.13")
LIMITS = (50, "10G")
EXCLUSIVE_PROCESS = 3


def processes(driver, pod):
    """Changes if a client or the control daemon is started again."""
    daemon_pid = driver.node.machine.run("cat /var/lib/kubelet/plugins/*/daemons/*/pipe/*.pid")
    return pod.container_ids(), driver.daemon_pod()["metadata"]["uid"], daemon_pid


def slice_uids(driver):
    return {each["metadata"]["uid"] for each in driver.slices()}


def assert_new_claims_work_and_nothing_is_left(driver, tenant):
    pod = tenant.start(*whole_gpu_pod("later", container("user", request="gpu")))
    assert pod.gpu_uuids()["gpu"] in pod.run("user", "nvidia-smi", "-L").stdout
    tenant.delete_pods()
    assert driver.traces_of_claims() == []


def test_a_kubelet_restart_disturbs_no_client(driver, tenant):
    """kubernetes-sigs/dra-driver-nvidia-gpu#330"""
    pod = tenant.start(*mps_example())
    before, old_slices = processes(driver, pod), slice_uids(driver)
    plugin = driver.plugin_pod()["status"]["containerStatuses"][0]["containerID"]

    driver.node.restart_kubelet()

    # A kubelet that starts deletes its node's slices.
    eventually(lambda: slice_uids(driver) - old_slices, "new slices")
    driver.wait_until_serving()
    assert pod.mps_limits("first") == LIMITS
    assert processes(driver, pod) == before
    assert_new_claims_work_and_nothing_is_left(driver, tenant)
    assert driver.plugin_pod()["status"]["containerStatuses"][0]["containerID"] == plugin


def test_an_upgrade_disturbs_no_client(driver, tenant):
    pod = tenant.start(*mps_example())
    before = processes(driver, pod)
    (new_tag,) = set(TAGS) - {driver.settings["image.tag"]}

    driver.install({"image.tag": new_tag})

    assert driver.plugin_pod()["spec"]["containers"][0]["image"].endswith(f":{new_tag}")
    assert pod.mps_limits("first") == LIMITS
    assert processes(driver, pod) == before
    assert_new_claims_work_and_nothing_is_left(driver, tenant)


@pytest.fixture
def uncordon_afterwards(driver):
    yield
    driver.control_plane.kubectl("uncordon", NAME)
    driver.wait_until_serving()


def test_a_drain_finishes_and_the_daemon_outlasts_its_clients(driver, uncordon_afterwards, tenant):
    template, manifest = mps_example()
    # Clients that ignore SIGTERM, and leave when they are told to.
    manifest["spec"]["terminationGracePeriodSeconds"] = 600
    for each in manifest["spec"]["containers"]:
        each["command"] = ["sh", "-c", "until [ -e /tmp/leave ]; do sleep 1; done"]
    pod = tenant.start(template, manifest)
    eventually(lambda: is_ready(driver.daemon_pod()), "the daemon's pod to be Ready")
    daemon = driver.daemon_pod()["metadata"]["uid"]

    with ThreadPoolExecutor(1) as pool:
        arguments = ("drain", NAME, "--ignore-daemonsets", "--force")
        drain = pool.submit(driver.control_plane.kubectl, *arguments)
        eventually(
            lambda: "deletionTimestamp" in pod.read()["metadata"] or drain.done(), "eviction"
        )
        assert pod.mps_limits("first") == LIMITS
        pod.run("first", "touch", "/tmp/leave", check=False)
        eventually(lambda: pod.run("first", "true", check=False).returncode, "a client to leave")
        assert pod.mps_limits("second") == LIMITS
        metadata = driver.daemon_pod()["metadata"]
        assert (metadata["uid"], metadata.get("deletionTimestamp")) == (daemon, None)
        pod.run("second", "touch", "/tmp/leave", check=False)

        assert f"node/{NAME} drained" in drain.result().stdout

    assert pod.read() is None
    assert driver.traces_of_claims() == []


def test_pods_come_back_by_themselves_after_a_reboot(driver, tenant):
    """kubernetes-sigs/dra-driver-nvidia-gpu#951"""
    template, manifest = mps_example()
    manifest["spec"]["restartPolicy"] = "Always"
    shared = tenant.start(template, manifest)
    whole = tenant.start(*whole_gpu_pod("whole", container("user", request="gpu")))
    uuids = {pod: pod.gpu_uuids()["gpu"] for pod in (shared, whole)}

    driver.node.reboot()

    def are_back():
        statuses = [*shared.containers().values(), *whole.containers().values()]
        return all(each["restartCount"] and "running" in each["state"] for each in statuses)

    eventually(are_back, "the pods to run again")
    assert shared.mps_limits("first") == shared.mps_limits("second") == LIMITS
    assert driver.node.gpus.compute_mode(uuids[shared]) == EXCLUSIVE_PROCESS
    assert uuids[whole] in whole.run("user", "nvidia-smi", "-L").stdout
    driver.wait_until_serving()
    tenant.delete_pods()
    assert driver.traces_of_claims() == []
