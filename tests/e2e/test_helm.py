"""The chart's own test, as a user runs it after an install."""

from tests.e2e.driver import NAMESPACE, RELEASE, on_nodes

pytestmark = on_nodes("gke-ubuntu")


def test_helm_test_passes(driver):
    report = driver.control_plane.helm("test", RELEASE, f"--namespace={NAMESPACE}", "--logs").stdout

    assert "Succeeded" in report
