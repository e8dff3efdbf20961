"""Control planes with the chart but no kubelet: the tests play the plugin, by writing GpuNodes."""

import pytest

from tests.cluster.controller.harness import Harness


@pytest.fixture(scope="module")
def start_harness(tmp_path_factory):
    """These tests stop API servers and remove the chart, so they share none with other tests."""
    started = []

    def start(version, **options):
        # One at a time: the previous one belongs to a parameter that is finished.
        while started:
            started.pop().close()
        started.append(Harness(tmp_path_factory.mktemp("plane"), version, **options))
        return started[0].start()

    yield start
    while started:
        started.pop().close()
