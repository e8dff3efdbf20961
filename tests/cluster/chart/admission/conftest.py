"""An API server with the chart and no controller, so that nothing acts on what a test writes."""

import pytest

from tests.cluster.chart.admission.server import Server
from tests.rig.cluster.control_plane import ControlPlane


@pytest.fixture(scope="package", params=["1.33", "1.34"])
def server(request, tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane"), request.param, api_only=True) as plane:
        yield Server(plane)
