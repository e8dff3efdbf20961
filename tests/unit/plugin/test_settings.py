import os
from pathlib import Path

import pytest

from kubelet_plugin.settings import read_settings

REQUIRED = ["--node-name", "node-0", "--image-name", "image"]


@pytest.fixture(autouse=True)
def _bare_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})


def test_a_flag_beats_its_variable_and_an_empty_variable_is_unset():
    os.environ.update(CDI_ROOT="/a", NAMESPACE="ours", NVIDIA_DRIVER_ROOT="")

    settings = read_settings([*REQUIRED, "--cdi-root", "/b"])

    assert (settings.cdi_root, settings.daemon_pod.namespace) == (Path("/b"), "ours")
    assert settings.driver.configured is None


def test_nvidias_other_spellings_work():
    os.environ.update(HOST_DRIVER_ROOT="/opt/nvidia/", FEATURE_GATES="MPSSupport=false,X=false,")

    settings = read_settings([*REQUIRED, "--container-driver-root", "/driver-root"])

    assert str(settings.driver.configured) == "/opt/nvidia"
    assert settings.driver.seen_at == Path("/driver-root")
    assert (settings.rules.mps, settings.rules.time_slicing) == (False, True)


def test_shm_is_half_the_memory_unless_set():
    """NVIDIA/k8s-device-plugin#770"""
    total_kib = int(Path("/proc/meminfo").read_text().split()[1])

    assert read_settings(REQUIRED).rules.shm_mib == total_kib // 2048
    assert read_settings([*REQUIRED, "--mps-shm-size", "2Gi"]).rules.shm_mib == 2048


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("MPS_SHM_SIZE", "2 GB", "such as 10Gi"),
        ("MPS_SHM_SIZE", "150%", "from 1% to 100%"),
        ("FEATURE_GATES", "PassthroughSupport=true", "no feature PassthroughSupport"),
        ("FEATURE_GATES", "MPSSupport", "true or false"),
        ("ADDITIONAL_XIDS_TO_IGNORE", "13;31", "separated by commas"),
    ],
)
def test_a_bad_value_names_its_variable(variable, value, message, capsys):
    os.environ[variable] = value

    with pytest.raises(SystemExit):
        read_settings(REQUIRED)

    last_line = capsys.readouterr().err.splitlines()[-1]
    assert f"${variable}" in last_line
    assert message in last_line
