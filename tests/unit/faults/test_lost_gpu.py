"""A claim ends while its GPU is not listed, as one that hangs is with health checks off."""

import pytest

from tests.rig.faults.kinds import KINDS, Holding
from tests.rig.faults.model.faults import Fault
from tests.rig.faults.model.node import ModelNode


@pytest.fixture(params=["mps", "time-sliced"])
def node(request):
    with ModelNode() as node:
        ref = node.allocate(Holding(KINDS[request.param]))
        assert node.prepare(ref) is None
        node.gpus.missing.add("GPU-0")
        assert node.unprepare(ref) is None  # or the pod would be terminating for ever
        node.delete_claim(ref)
        yield node


def test_its_settings_are_put_back_when_it_returns_even_to_a_restarted_plugin(node):
    node.restart()
    node.sweep()

    node.gpus.missing.clear()
    node.sweep()

    assert (node.gpus.modes["GPU-0"], node.leftovers()) == (0, [])


def test_the_wait_for_it_takes_no_call_to_the_api_server(node):
    node.gpus.missing.clear()

    node.sweep(Fault("api"))

    assert (node.gpus.modes["GPU-0"], node.leftovers()) == (0, [])
