"""A kill before each step of each kind of claim's calls, on the model."""

import itertools

import pytest

from tests.rig.faults.kinds import CARVED, KINDS, Holding
from tests.rig.faults.model.faults import Fault, Killed
from tests.rig.faults.model.gpus import CarvableGpus
from tests.rig.faults.model.node import ModelNode


def retry(node, ref, holding):
    assert node.prepare(ref) is None
    node.start_container(ref, holding)
    container = node.containers.pop(ref.uid)
    assert bool(container.supervisor) == holding.kind.has_daemon
    assert bool(container.mig_uuid) == bool(holding.kind.slices)
    assert node.gpus.modes["GPU-1"] == (holding.kind.compute_mode or 0)


def reboot_and_retry(node, ref, holding):
    node.reboot()
    retry(node, ref, holding)


def give_up(node, ref, holding):
    pass


@pytest.mark.parametrize("then", [retry, reboot_and_retry, give_up])
@pytest.mark.parametrize("verb", ["prepare", "unprepare"])
@pytest.mark.parametrize("kind", (KINDS | CARVED).values(), ids=str)
def test_a_kill_leaves_nothing_behind(kind, verb, then):
    holding, half_carved = Holding(kind, gpu=1), 0
    with ModelNode(gpus_type=CarvableGpus) as node:
        for step in itertools.count():
            ref = node.allocate(holding)
            if verb == "unprepare":
                assert node.prepare(ref) is None
            if not (error := getattr(node, verb)(ref, Fault("kill", step))):
                break
            assert isinstance(error, Killed)
            half_carved += None in node.gpus.instances.values()

            then(node, ref, holding)
            assert node.unprepare(ref) is None
            node.delete_claim(ref)

            assert node.leftovers() == []
            assert (node.gpus.modes["GPU-1"], node.gpus.in_mig_mode["GPU-1"]) == (0, False)
    assert step >= 2
    # One kill fell between the GPU instance and its compute instance.
    assert half_carved == bool(kind.slices)
