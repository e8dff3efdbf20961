"""Whatever the API server accepts in a claim reaches the plugin."""

import json

import pytest

from tests.rig import claims
from tests.rig.faults.kinds import KINDS, Holding

TEXTS = (
    "$(touch /tmp/x); `id`",
    "1G\nquit\n",
    "../../../etc",
    '"}]\n  hostNetwork: true',
    "${name}",
    "\0",
    "\ud800",
    "9" * 5000,
)


def configs_with(text):
    yield claims.mps(defaultPinnedDeviceMemoryLimit=text)
    yield claims.mps(defaultPerDevicePinnedMemoryLimit={text: "1Gi"})
    yield claims.mps(defaultActiveThreadPercentage=text)
    yield claims.mps(shmSize=text)
    yield claims.mps(**{text: 1})
    yield claims.time_slicing(text)
    yield claims.config(text)


def assert_refused(bench, parameters):
    """`parameters` is JSON, as bytes, since Python could not write all of it."""
    allocation = {
        "devices": {
            "results": [claims.result("gpu-0", pool=bench.node.name)],
            "config": [claims.entry("PARAMETERS")],
        }
    }
    claim = bench.create_claim()
    body = json.dumps(claim | {"status": {"allocation": allocation}}).encode()
    body = body.replace(b'"PARAMETERS"', parameters)
    path = bench.api.path("resourceclaims", claim["metadata"]["name"], bench.namespace)
    assert bench.send_raw("PUT", f"{path}/status", body) == 200

    with bench.fuse() as side_effects:
        error = bench.prepare(claim)
    bench.send_raw("DELETE", path)

    assert error.startswith("InvalidConfig")
    assert error.isprintable()
    assert len(error) < 1500
    assert side_effects == []


@pytest.mark.parametrize("text", TEXTS, ids=lambda text: ascii(text[:12]))
def test_text_in_any_field_is_refused_before_anything_is_touched(bench, text):
    for parameters in configs_with(text):
        assert_refused(bench, json.dumps(parameters).encode())


@pytest.mark.parametrize(
    "sharing",
    [
        pytest.param(b"[" * 5000 + b"]" * 5000, id="5000 lists deep"),
        pytest.param(b"[" * 900 + b"]" * 900, id="900 lists deep"),
        pytest.param(b'{"a":' * 1600 + b"1" + b"}" * 1600, id="1600 maps deep"),
        pytest.param(b"[" + b"0," * 5000 + b"0]", id="10 KiB of values"),
        pytest.param(b'{"strategy":"' + b"x" * 10_000 + b'"}', id="10 KiB of text"),
        pytest.param(b'{"strategy":"\xff\xfe"}', id="not UTF-8"),
    ],
)
def test_a_huge_deep_or_undecodable_config_is_refused(bench, sharing):
    parameters = json.dumps(claims.config() | {"sharing": "SHARING"}).encode()

    assert_refused(bench, parameters.replace(b'"SHARING"', sharing))


@pytest.mark.parametrize("field", ["uid", "namespace", "name"])
def test_a_path_in_the_kubelets_own_request_goes_nowhere(bench, field):
    claim = bench.allocate(Holding(KINDS["plain"]))
    claim["metadata"][field] = "../../plugin.lock"

    with bench.fuse() as side_effects:
        assert bench.prepare(claim).startswith("ClaimNotFound")
        assert bench.unprepare(claim) == ""

    assert side_effects == []
