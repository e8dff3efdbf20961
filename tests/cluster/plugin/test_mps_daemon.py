"""An MPS daemon among unkind pods and clusters."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.rig.cluster.cluster import DRIVER_NAMESPACE
from tests.rig.cluster.manifests import claim, container, mps, pod
from tests.rig.cluster.waiting import wait_for
from tests.rig.cluster.workloads import mps_limits

HALF = mps(defaultActiveThreadPercentage=50, defaultPinnedDeviceMemoryLimit="10Gi")
DAEMONS = "app.kubernetes.io/component=mps-control-daemon"


def daemon_objects(cluster, resource):
    return cluster.api.list(resource, DRIVER_NAMESPACE, labels=DAEMONS)


def test_a_pods_own_shm_and_second_user_are_warned_of_and_limits_hold_for_both(cluster, node):
    """NVIDIA/k8s-device-plugin#770, bottlerocket-os/bottlerocket#4673, and
    kubernetes-sigs/dra-driver-nvidia-gpu#974 and #1158."""
    own_shm = container(
        "loader", uid=1000, volumeMounts=[{"name": "dshm", "mountPath": "/dev/shm"}]
    )
    volumes = [{"name": "dshm", "emptyDir": {"medium": "Memory"}}]
    containers = [own_shm, container("other", uid=2000)]
    cluster.apply(claim("c", HALF), pod("p", "c", containers=containers, volumes=volumes))
    cluster.wait_for_pod("p")

    warning = cluster.wait_for_warning("p", "MpsShmConflict")
    assert "container loader mounts the volume dshm" in warning
    assert "remove that volumeMount" in warning
    warning = cluster.wait_for_warning("p", "MpsSeveralUsers")
    assert "(1000, 2000)" in warning
    assert "multiUser to true" in warning
    for name in ("loader", "other"):
        assert mps_limits(cluster.container("p", name)) == (50, "10G")
        cluster.exec("p", "touch", f"/dev/shm/{name}", container=name)
    assert node.mps_daemons()[0].exec(["ls", "/dev/shm"]).stdout.split() == ["loader", "other"]
    assert int(cluster.exec("p", "df", "-m", "--output=size", "/dev/shm").split()[-1]) >= 1024


def test_multi_user_on_a_driver_without_it_is_said(cluster, node):
    containers = [container("a", uid=1000), container("b", uid=2000)]
    cluster.apply(claim("c", mps(multiUser=True)), pod("p", "c", containers=containers))
    cluster.wait_for_pod("p")

    assert "which this node's lacks" in cluster.wait_for_warning("p", "MpsSeveralUsers")


def test_a_killed_daemon_and_a_deleted_deployment_come_back_with_their_limits(cluster, node):
    cluster.apply(claim("c", HALF), pod("p", "c"))
    cluster.wait_for_pod("p")
    (daemon,) = node.mps_daemons()
    (pid,) = Path(f"/proc/{daemon.pid}/task/{daemon.pid}/children").read_text().split()

    os.kill(int(pid), signal.SIGKILL)

    cluster.wait_for_warning("p", "MpsDaemonRestarted")
    assert mps_limits(cluster.container("p")) == (50, "10G")
    assert node.mps_daemons() == [daemon]

    (deployment,) = daemon_objects(cluster, "deployments")
    cluster.api.delete("deployments", deployment["metadata"]["name"], DRIVER_NAMESPACE)

    cluster.wait_for_warning("p", "restart 2")
    assert mps_limits(cluster.container("p")) == (50, "10G")
    cluster.delete_pod("p")
    node.wait_until_clean()


def test_a_drain_cannot_evict_the_daemon_and_the_next_claim_gets_a_clean_gpu(cluster, node):
    """NVIDIA/gpu-operator#2717 and kubernetes-sigs/dra-driver-nvidia-gpu#1262."""
    cluster.kubectl("taint", "node", node.name, "team=vision:NoSchedule")
    anywhere = {"tolerations": [{"operator": "Exists"}]}
    cluster.apply(claim("c", HALF), pod("p", "c", **anywhere))
    cluster.apply(claim("next"), pod("next", "next", **anywhere))
    cluster.wait_for_pod("p")
    wait_for(
        lambda: daemon_objects(cluster, "poddisruptionbudgets")[0]["status"]["currentHealthy"],
        "the budget to count the daemon",
    )

    only_the_daemon = cluster.kubectl(
        "drain", node.name, f"--pod-selector={DAEMONS}", "--timeout=1s", check=False
    )
    assert "disruption budget" in only_the_daemon.stderr

    cluster.delete_pod("p")
    cluster.wait_for_pod("next")
    assert daemon_objects(cluster, "pods") == []
    assert node.gpus.compute_mode(0) == 0


def no_image(cluster, node):
    node.kubelet.unpullable.add("gpu-dra-driver")
    return node.kubelet.unpullable.clear


def baseline_security(cluster, node):
    def enforce(level):
        label = f"pod-security.kubernetes.io/enforce={level}"
        cluster.kubectl("label", "--overwrite", "namespace", DRIVER_NAMESPACE, label)

    enforce("baseline")
    return lambda: enforce("privileged")


def no_quota(cluster, node):
    cluster.kubectl("-n", DRIVER_NAMESPACE, "create", "quota", "tight", "--hard=pods=1")
    return lambda: cluster.kubectl("-n", DRIVER_NAMESPACE, "delete", "quota", "tight")


def broken_program(cluster, node):
    program = node.root / "opt/nvidia/bin/nvidia-cuda-mps-control"
    program.unlink()  # it is a hard link into the cache
    shutil.copy("/bin/false", program)
    return node.install_driver


@pytest.mark.parametrize(
    ("obstruct", "words"),
    [
        (no_image, ["MpsImagePullFailed", "imagePullSecrets"]),
        (baseline_security, ["MpsPodRefused", "pod-security.kubernetes.io/enforce=privileged"]),
        (no_quota, ["MpsPodRefused", "tight", "ResourceQuotas"]),
        (broken_program, ["MpsDaemonExited", "MPS control daemon exited", "gpu-dra doctor"]),
    ],
)
def test_the_prepare_error_says_why_the_daemon_cannot_start(cluster, node, obstruct, words):
    """kubernetes-sigs/dra-driver-nvidia-gpu#1045 and #1212."""
    clear = obstruct(cluster, node)
    try:
        cluster.apply(claim("c", HALF), pod("p", "c"))
        warning = cluster.wait_for_warning("p", "FailedPrepareDynamicResources")
    finally:
        clear()

    assert [word for word in words if word not in warning] == [], warning
    cluster.wait_for_pod("p")
    assert mps_limits(cluster.container("p")) == (50, "10G")


def test_no_daemon_pod_is_sent_to_a_stopping_node_and_failed_ones_are_removed(cluster, node):
    cluster.apply(claim("c", HALF), pod("p", "c"))
    cluster.wait_for_pod("p")
    (first,) = daemon_objects(cluster, "pods")
    node.kubelet.stop()
    cluster.kubectl("taint", "node", node.name, "node.kubernetes.io/not-ready:NoSchedule")

    evicted = '{"status": {"phase": "Failed", "reason": "Terminated"}}'
    name = first["metadata"]["name"]
    cluster.kubectl(
        "-n", DRIVER_NAMESPACE, "patch", "pod", name, "--subresource=status", "-p", evicted
    )

    def states():
        return [
            (each["status"].get("conditions") or [{}])[0].get("reason")
            for each in daemon_objects(cluster, "pods")
            if "deletionTimestamp" not in each["metadata"]
        ]

    wait_for(lambda: "Unschedulable" in states(), states)
    assert len(states()) <= 2

    node.gpus.xid(0, 79)  # any change makes the plugin tidy up now, and not in half a minute
    wait_for(lambda: states() == ["Unschedulable"], states)
