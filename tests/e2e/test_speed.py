"""How long an MPS claim takes to prepare, beside the least that any Deployment takes here."""

import re
import time
from statistics import median

from tests.e2e.driver import NAMESPACE, TAGS, on_nodes
from tests.e2e.tenant import mps_example
from tests.rig.vm.driver_image import REPOSITORY
from tests.rig.vm.node import NAME

pytestmark = on_nodes("gke-ubuntu")
ROUNDS = 3


def prepare_calls(driver):
    """The number and the total seconds of all NodePrepareResources calls, as the kubelet saw."""
    metrics = driver.api.request("GET", f"/api/v1/nodes/{NAME}/proxy/metrics")
    series = r"^dra_grpc_operations_duration_seconds_{}{{.*/NodePrepareResources.*}} (\S+)$"
    return [
        sum(map(float, re.findall(series.format(part), metrics, re.MULTILINE)))
        for part in ("count", "sum")
    ]


def time_mps_prepare(driver, tenant, name):
    template, pod = mps_example()
    template["metadata"]["name"] = name
    pod["spec"]["resourceClaims"][0]["resourceClaimTemplateName"] = name
    del pod["spec"]["containers"][1:]
    calls_before, seconds_before = prepare_calls(driver)

    tenant.start(template, pod)

    calls, seconds = prepare_calls(driver)
    assert calls - calls_before == 1, "the kubelet had to ask again"
    tenant.delete_pods()
    return seconds - seconds_before


def time_bare_deployment(driver, name):
    """From its creation until its container, of the driver's image, has made a file."""
    pod = {
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 1,
        "volumes": [{"name": "rig", "hostPath": {"path": "/run/rig"}}],
        "containers": [
            {
                "name": "bare",
                "image": f"{REPOSITORY}:{TAGS[0]}",
                "command": ["sh", "-c", f": > /rig/{name}; exec sleep 3600"],
                "volumeMounts": [{"name": "rig", "mountPath": "/rig"}],
            }
        ],
    }
    labels = {"bare": name}
    template = {"metadata": {"labels": labels}, "spec": pod}
    deployment = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }
    mark = driver.node.machine.share / name
    mark.unlink(missing_ok=True)

    started = time.monotonic()
    driver.api.create(deployment, NAMESPACE)
    driver.node.wait_for(mark.exists, "a bare Deployment to start", interval_seconds=0.02)
    seconds = time.monotonic() - started

    driver.api.delete("deployments", name, NAMESPACE)
    driver.node.wait_for(
        lambda: not driver.api.list("pods", NAMESPACE, labels="bare"), "its pod to go"
    )
    return seconds


def test_an_mps_claim_is_prepared_in_one_call(driver, tenant, say):
    floors, figures = [], []
    for number in range(ROUNDS):
        floors.append(time_bare_deployment(driver, f"bare-{number}"))
        figures.append(time_mps_prepare(driver, tenant, f"mps-{number}"))

    for what, times in (("Prepare an MPS claim", figures), ("Start a bare Deployment", floors)):
        say(f"{what}: {median(times):.1f} s, the median of {[round(t, 1) for t in times]}")
    say(f"Ratio: {median(figures) / median(floors):.2f}, with no kubelet retry")
