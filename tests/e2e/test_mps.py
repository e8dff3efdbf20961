"""The MPS example, on driver roots that are read-only and have no shell."""

from tests.e2e.driver import NAMESPACE, eventually, on_nodes
from tests.e2e.tenant import NOT_ROOT, mps_example

pytestmark = on_nodes("gke-ubuntu", "talos-1.13")
EXCLUSIVE_PROCESS = 3


def test_both_containers_read_their_limits_from_the_daemon_and_nothing_is_left(driver, tenant):
    """kubernetes-sigs/dra-driver-nvidia-gpu#469 and kubernetes-sigs/dra-driver-nvidia-gpu#605"""
    pod = tenant.start(*mps_example())

    assert pod.mps_limits("first") == (50, "10G")
    assert pod.mps_limits("second") == (50, "10G")
    assert driver.node.gpus.compute_mode(pod.gpu_uuids()["gpu"]) == EXCLUSIVE_PROCESS
    pod.run("first", "touch", "/dev/shm/from-a-client")
    in_daemon_pod = driver.control_plane.kubectl(
        *("exec", f"--namespace={NAMESPACE}", driver.daemon_pod()["metadata"]["name"], "--"),
        *("sh", "-c", "ls /dev/shm; cd /driver-root; ls bin/sh usr/bin/sh; mkdir new"),
        check=False,
    )
    assert "from-a-client" in in_daemon_pod.stdout.split()
    assert in_daemon_pod.stderr.count("No such file or directory") == 2
    assert "Read-only file system" in in_daemon_pod.stderr
    assert driver.traces_of_claims()

    tenant.delete_pods()

    assert driver.traces_of_claims() == []


def test_a_cuda_client_that_is_not_root_makes_the_daemon_start_its_server(driver, tenant):
    """bottlerocket-os/bottlerocket#4673"""
    template, manifest = mps_example()
    manifest["spec"]["containers"] = [
        manifest["spec"]["containers"][0] | {"securityContext": NOT_ROOT}
    ]
    pod = tenant.start(template, manifest)
    daemon = driver.daemon_pod()
    assert "Starting new server" not in driver.log(daemon)

    pod.run("first", "cuda-client", "init")

    # With no GPU this is as far as the real server gets, once it has loaded the real libcuda.
    eventually(lambda: "no CUDA-capable device is detected" in driver.log(daemon), "the server")
    assert "for user 1000" in driver.log(daemon)
    assert pod.mps_limits("first") == (50, "10G")
    tenant.delete_pods()
    assert driver.traces_of_claims() == []
