"""The chart's own test, as a user runs it after an install."""

import json

from tests.e2e.driver import NAMESPACE, RELEASE, on_nodes

pytestmark = on_nodes("gke-ubuntu")


def test_helm_test_passes(driver):
    helm, release = driver.control_plane.helm, (RELEASE, f"--namespace={NAMESPACE}")

    helm("test", *release)

    hooks = json.loads(helm("status", *release, "--output=json").stdout)["hooks"]
    assert {h["name"]: h["last_run"]["phase"] for h in hooks if "test" in h["events"]} == {
        f"{RELEASE}-test-install": "Succeeded",
        f"{RELEASE}-test-gpu-pod": "Succeeded",
    }
