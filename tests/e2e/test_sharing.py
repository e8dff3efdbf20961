"""Claims of different namespaces on the one GPU that values/gke-ubuntu.yaml shares."""

from tests.e2e.driver import EXCLUSIVE_PROCESS, on_nodes
from tests.e2e.tenant import claim_and_pod, container
from tests.rig.cluster import manifests

pytestmark = on_nodes("gke-ubuntu")
SHOW_LIMITS = "echo $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE $CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"


def share(**capacity):
    request = manifests.request("gpu", "shared-gpu", capacity={"requests": capacity})
    return claim_and_pod("server", [request], [container("user", request="gpu")])


def test_two_claims_share_one_daemon_until_the_last_has_left(driver, tenant, other_tenant):
    quarter = other_tenant.start(*share(memory="10Gi", compute="25"))
    daemon = driver.daemon_process()
    half = tenant.start(*share(memory="20Gi", compute="50"))

    uuid = half.gpu_uuids()["gpu"]
    assert quarter.gpu_uuids()["gpu"] == uuid
    assert quarter.output("user", SHOW_LIMITS) == "25 0=10240M"
    assert half.output("user", SHOW_LIMITS) == "50 0=20480M"

    other_tenant.delete_pods()
    assert driver.daemon_process() == daemon
    assert driver.node.gpus.read().compute_mode(uuid) == EXCLUSIVE_PROCESS
    half.start_mps_server("user")

    tenant.delete_pods()
    assert driver.traces_of_claims() == []
