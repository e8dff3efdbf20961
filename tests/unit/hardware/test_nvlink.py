"""Which GPUs are said to be linked."""

import pytest

from tests.rig.gpu import a100, h100, t4


@pytest.mark.parametrize(
    ("links", "groups"),
    [
        (["", "x", "", "x"], [None, "gpu-1", None, "gpu-1"]),
        (["a", "a", "b", "b"], ["gpu-0", "gpu-0", "gpu-2", "gpu-2"]),
        (["switch"] * 3 + [""], ["gpu-0"] * 3 + [None]),
        (["switch"], [None]),
        (["a", "a b", "b"], ["gpu-0", "gpu-0", None]),
        (
            [f"{half} across-{place}" for half in "ab" for place in range(4)],
            ["gpu-0"] * 4 + ["gpu-4"] * 4,
        ),
    ],
    ids=["one-bridge", "two-bridges", "nvswitch", "alone", "chain", "cube-mesh"],
)
def test_any_two_gpus_of_a_group_are_linked(make_node, links, groups):
    inventory, problems = make_node(*(a100(nvlink=each) for each in links), t4()).read()

    assert [gpu.nvlink_group for gpu in inventory.gpus] == [*groups, None]
    assert problems == ()


def test_a_gpu_that_is_carved_for_a_while_stays_in_its_group(make_node):
    node = make_node(h100(nvlink="switch"), h100(nvlink="switch"))
    monitor = node.start(dynamic_mig=True)

    monitor.set_mig_mode(node.gpus.uuids[0], True)

    gpus = monitor.current(60).inventory.gpus
    assert [(gpu.mig_enabled, gpu.nvlink_group) for gpu in gpus] == [
        (True, "gpu-0"),
        (False, "gpu-0"),
    ]
