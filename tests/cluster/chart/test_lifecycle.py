"""`helm upgrade`, `helm rollback` and `helm test` on a live release."""

import shutil

import pytest

from dra_driver import __version__
from tests.rig.cluster.cluster import CHART, DRIVER_NAMESPACE, RELEASE
from tests.rig.cluster.manifests import claim, mps, pod
from tests.rig.cluster.waiting import wait_for
from tests.rig.cluster.workloads import mps_limits
from tests.rig.gpu import a100

CHECK = f"{RELEASE}-test-install"


def helm(cluster, command, *arguments, **options):
    return cluster.helm(command, RELEASE, *arguments, "--namespace", DRIVER_NAMESPACE, **options)


def next_release(folder):
    """A copy of the chart with another image, and one more field in its CRD."""
    chart = shutil.copytree(CHART, folder / "chart")
    indent = " " * 16
    for name, old, new in (
        ("Chart.yaml", __version__, "99.0.0"),
        ("templates/gpunodes.yaml", "gpuCount:", f"added: {{type: string}}\n{indent}gpuCount:"),
    ):
        (chart / name).write_text((chart / name).read_text().replace(old, new))
    return chart


def status_fields(cluster):
    crd = cluster.api.get("customresourcedefinitions", "gpunodes.dra-driver.internal")
    schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    return schema["properties"]["status"]["properties"]


def start_client(cluster, name, percentage):
    limits = mps(defaultActiveThreadPercentage=percentage, defaultPinnedDeviceMemoryLimit="2Gi")
    cluster.apply(claim(name, limits), pod(name, name))
    cluster.wait_for_pod(name)


def daemon_tags(cluster):
    labels = "app.kubernetes.io/component=mps-control-daemon"
    pods = cluster.api.list("pods", DRIVER_NAMESPACE, labels=labels)
    return sorted(it["spec"]["containers"][0]["image"].partition(":")[2] for it in pods)


def test_claims_outlive_an_upgrade_and_a_rollback_with_no_hook(cluster, tmp_path):
    def change_release(*arguments):
        before = node.plugin().pid
        cluster.installed = None
        helm(cluster, *arguments, "--no-hooks")
        cluster.wait_for_rollout()
        assert node.plugin().pid != before

    def processes():
        clients = [cluster.container(name) for name in ("old", "new")]
        return {each.pid for each in (*clients, *node.mps_daemons())}

    node = cluster.add_node(gpus=[a100(), a100()])
    start_client(cluster, "old", 25)
    [first_daemon] = node.mps_daemons()
    slices = node.slices()

    change_release("upgrade", next_release(tmp_path))
    assert "added" in status_fields(cluster)
    start_client(cluster, "new", 50)
    assert daemon_tags(cluster) == [__version__, "99.0.0"]
    running = processes()

    change_release("rollback")

    assert "added" not in status_fields(cluster)
    assert first_daemon.pid in running
    assert processes() == running
    assert node.slices() == slices
    for name, percentage in (("old", 25), ("new", 50)):
        assert mps_limits(cluster.container(name)) == (percentage, "2G")
        cluster.delete_pod(name)
    node.wait_until_clean()
    cluster.installed = ({}, ())


@pytest.mark.parametrize("k8s", ["1.33"])
def test_helm_test_names_a_node_that_offers_nothing_and_passes_once_it_does(cluster):
    values = {"tests": {"waitSeconds": 0, "gpuPod": {"enabled": True}}}
    cluster.install(values)
    node = cluster.add_node(driver=False)
    reason = wait_for(lambda: node.status().get("reason"), "the node's problem")

    assert helm(cluster, "test", check=False).returncode != 0
    [failed] = cluster.api.list("pods", DRIVER_NAMESPACE, labels=f"job-name={CHECK}")
    assert f"{node.name}: {reason}" in cluster.logs(
        failed["metadata"]["name"], None, DRIVER_NAMESPACE
    )

    node.install_driver()
    node.wait_for_devices()
    cluster.wait_for_rollout()

    assert helm(cluster, "test").stdout.count("Succeeded") == 2
    assert node.gpus.uuids[0] in "".join(it.log_file.read_text() for it in node.slots("test"))
    node.wait_until_clean()
