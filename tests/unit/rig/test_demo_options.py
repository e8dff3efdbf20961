"""The demo checks its variables and files before it starts anything."""

import pytest

from tests.rig.demo.console import DemoError
from tests.rig.demo.options import read_options
from tests.rig.fetch.cache import CHECKOUT

INPUTS = CHECKOUT / "tests/inputs"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_manifest_from_windows_reads_the_same(tmp_path, encoding):
    original = INPUTS / "mps-claim.yaml"
    text = f"---\n---\n{original.read_text()}---\n# the end\n"
    (tmp_path / "mine.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))

    options = read_options({"SCENARIO": str(tmp_path / "mine.yaml")})

    assert options.manifests == read_options({"SCENARIO": str(original)}).manifests
    assert len(options.manifests) == 2


def test_an_example_is_converted_for_the_older_cluster():
    template = read_options({"K8S": "1.33"}).manifests[0]

    assert template["apiVersion"] == "resource.k8s.io/v1beta1"
    assert template["spec"]["spec"]["devices"]["requests"] == [
        {"name": "gpu", "deviceClassName": "gpu.nvidia.com"}
    ]


def test_unset_variables_follow_the_users_files(tmp_path):
    (tmp_path / "values.yaml").write_text("nvidiaDriverRoot: /home/kubernetes/bin/nvidia/")

    options = read_options(
        {"SCENARIO": f"{INPUTS}/mps-claim-v1beta1.yaml", "VALUES": f"{tmp_path}/values.yaml"}
    )

    assert (options.k8s, options.root) == ("1.33", "gke-cos")


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"SCENARIO": "msp"}, "neither a file nor one of .*mps"),
        ({"SCENARIO": str(INPUTS)}, "Is a directory"),
        ({"SCENARIO": f"{INPUTS}/gke-values.yaml"}, "Helm values go in VALUES="),
        ({"SCENARIO": f"{INPUTS}/mps-claim.yaml", "K8S": "1.33"}, "set K8S=1.34"),
        ({"VALUES": f"{INPUTS}/mps-claim.yaml"}, "a manifest goes in SCENARIO="),
        ({"VALUES": "absent.yaml"}, "cannot read absent.yaml"),
        ({"ROOT": "gke"}, "not one of gke-ubuntu"),
        ({"K8S": "1.30"}, "not one of 1.33, 1.34"),
        ({"KEEP": "2"}, "neither 1 nor 0"),
    ],
)
def test_a_wrong_variable_is_named_with_what_is_allowed(env, message):
    with pytest.raises(DemoError, match=message):
        read_options(env)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "holds no Kubernetes"), (b"a: [1\nb: 2", "(?s)YAML.*line 2"), (b"\x80", "not text")],
)
def test_a_broken_manifest_is_refused(tmp_path, content, message):
    (tmp_path / "mine.yaml").write_bytes(content)

    with pytest.raises(DemoError, match=message):
        read_options({"SCENARIO": str(tmp_path / "mine.yaml")})
