"""The stand-in discards the CDI specs that a real runtime would."""

import pytest

from tests.rig.kubelet.runtime.cdi import validate


def device(name="a", **edits):
    return {"name": name, "containerEdits": edits or {"env": ["A=1"]}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cdiVersion": "0.6.0"}, "cdiVersion is not valid"),
        ({"kind": "example.com/a.b"}, "kind is not valid"),
        ({"devices": []}, "devices is missing"),
        ({"devices": [device(env=[])]}, "empty edits"),
        ({"devices": [device(), device()]}, "one name"),
        ({"devices": [device("a-")]}, "name is not valid"),
        ({"devices": [device(env=["A"])]}, r"env\[0\] is not valid"),
        ({"devices": [device(additionalGids=[5])]}, "unknown field additionalGids"),
        ({"devices": [device(deviceNodes=[{"path": "/a", "major": "1"}])]}, "wrong type"),
        ({"devices": [device("0")], "cdiVersion": "0.4.0"}, "needs version 0.5.0"),
    ],
)
def test_one_fault_voids_a_spec(changes, message):
    spec = {"cdiVersion": "0.5.0", "kind": "example.com/gpu", "devices": [device()]}
    validate(spec)

    with pytest.raises(ValueError, match=message):
        validate(spec | changes)
