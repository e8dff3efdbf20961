"""The rig refuses what real clusters refuse, and isolates what real nodes isolate."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rig.cluster.api import ApiError
from tests.rig.cluster.manifests import claim, container, pod
from tests.rig.cluster.waiting import wait_for
from tests.rig.fetch.cache import CHECKOUT


def with_host_path(name, path, propagation, **security):
    mount = {"name": "host", "mountPath": "/mnt", "mountPropagation": propagation}
    return pod(
        name,
        containers=[container(volumeMounts=[mount], securityContext=security)],
        volumes=[{"name": "host", "hostPath": {"path": path, "type": "DirectoryOrCreate"}}],
        nodeSelector={"nvidia.com/gpu.present": "true"},
    )


@pytest.fixture
def privileged(cluster):
    labels = {"pod-security.kubernetes.io/enforce": "privileged"}
    cluster.api.patch("namespaces", cluster.namespace, {"metadata": {"labels": labels}})


@pytest.mark.parametrize("k8s", ["1.33", "1.34"])
def test_a_system_priority_class_needs_a_quota(cluster):
    with pytest.raises(ApiError, match="insufficient quota to match these scopes"):
        cluster.apply(pod("critical", priorityClassName="system-node-critical"))


@pytest.mark.parametrize("k8s", ["1.33", "1.34"])
def test_baseline_pod_security_holds_in_a_namespace_with_no_label(cluster):
    with pytest.raises(ApiError, match=r'violates PodSecurity "baseline.*hostPID'):
        cluster.apply(pod("curious", hostPID=True))


@pytest.mark.parametrize(("k8s", "served"), [("1.33", ["v1beta1"]), ("1.34", ["v1"])])
def test_each_version_serves_one_resource_api(cluster, served):
    group = cluster.api.request("GET", "/apis/resource.k8s.io")

    assert [each["version"] for each in group["versions"]] == served


def test_a_container_without_a_claim_has_nothing_of_the_driver(cluster, node):
    strict = container(uid=1000, securityContext={"readOnlyRootFilesystem": True})
    cluster.apply(pod("plain", containers=[strict], nodeName=node.name))
    cluster.wait_for_pod("plain")
    inside = cluster.container("plain")

    assert "No such file" in inside.exec(["nvidia-cuda-mps-control"]).stderr
    assert "nvidia" not in cluster.exec("plain", "ls", "/dev")
    assert cluster.exec("plain", "id", "-u") == "1000\n"
    assert cluster.exec("plain", "cat", "/proc/1/comm") == "sleep\n"
    assert "Read-only file system" in inside.exec(["touch", "/tmp/x"]).stderr


@pytest.mark.usefixtures("privileged")
def test_mounts_propagate_only_as_pods_ask(cluster, node):
    cluster.apply(
        with_host_path("source", "/var/shared", "Bidirectional", privileged=True),
        with_host_path("follower", "/var/shared", "HostToContainer"),
        with_host_path("private", "/var/shared", "None"),
    )
    for name in ("source", "follower", "private"):
        cluster.wait_for_pod(name)
    mount = "mkdir -p /mnt/new && mount -t tmpfs none /mnt/new && touch /mnt/new/mark"

    assert "denied" in cluster.container("private").exec(["sh", "-c", mount]).stderr
    cluster.exec("source", "sh", "-c", mount)
    cluster.delete_pod("source")

    assert node.path("/var/shared/new/mark").exists()
    assert cluster.exec("follower", "ls", "/mnt/new") == "mark\n"
    assert cluster.exec("private", "ls", "/mnt/new") == ""
    node.reboot()
    assert "/var/shared/new" not in node.machine.mounts()


@pytest.mark.usefixtures("privileged")
def test_the_driver_root_is_read_only_even_to_a_privileged_pod(cluster, node):
    cluster.apply(with_host_path("writer", "/opt/nvidia", "None", privileged=True))
    cluster.wait_for_pod("writer")

    assert "Read-only file system" in cluster.container("writer").exec(["mkdir", "/mnt/x"]).stderr


def test_a_container_does_not_start_on_a_cdi_spec_that_a_runtime_would_discard(cluster, node):
    cluster.apply(claim("gpu"), pod("user", "gpu"))
    cluster.wait_for_pod("user")
    (spec,) = node.cdi_specs()
    spec.write_text(spec.read_text().replace("{", '{"annotations": {"a": "b"},', 1))

    cluster.container("user").kill()

    assert "unknown field annotations" in cluster.wait_for_warning("user", "unresolvable CDI")


@pytest.mark.parametrize(("status", "phase"), [(0, "Succeeded"), (3, "Failed")])
def test_a_pod_that_ends_reports_how(cluster, status, phase):
    once = container(command=["sh", "-c", f"echo $(WORD); exit {status}"])
    once["env"] = [{"name": "WORD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]
    cluster.apply(pod("once", containers=[once], restartPolicy="Never"))

    (ended,) = cluster.wait_for_pod("once", phase)["status"]["containerStatuses"]

    assert ended["state"]["terminated"]["exitCode"] == status
    assert cluster.logs("once") == "once\n"


def test_a_failed_liveness_probe_restarts_the_container(cluster):
    probe = {"exec": {"command": ["false"]}, "periodSeconds": 1, "failureThreshold": 1}
    cluster.apply(pod("ill", containers=[container(livenessProbe=probe)]))

    cluster.wait_for_warning("ill", "Liveness probe failed")

    wait_for(lambda: cluster.slot("ill").starts > 1, "a restart")


def descendants(pid):
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{pid}\n" in status.read_text():
                found += [status.parent.name, *descendants(status.parent.name)]
    return found


def is_alive(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@pytest.mark.usefixtures("needs_root")
def test_no_process_outlives_a_killed_rig():
    script = """
from tests.rig.cluster.cluster import Cluster
from tests.rig.cluster.manifests import pod
with Cluster(api_only=True) as cluster:
    cluster.apply(pod("sleeper", nodeName="system", automountServiceAccountToken=False),
                  namespace=cluster.plane.create_namespace("a"))
    cluster.wait_for_pod("sleeper", namespace="a")
    print(cluster.folder, cluster.container("sleeper", namespace="a").pid, flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=CHECKOUT, text=True, **pipes) as rig:
        folder, sleeper = rig.stdout.readline().split()
        started = descendants(rig.pid)
        os.kill(rig.pid, signal.SIGKILL)

        wait_for(lambda: not any(map(is_alive, started)), "the rig's processes to end")

    assert sleeper in started
    shutil.rmtree(folder)
