"""As much of `make test-gpu` as a machine with no GPU can run."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.rig.fetch.cache import CHECKOUT
from tests.rig.gpu import SimulatedGpus, h100
from tests.rig.roots import install_driver

# As root, libcuda makes device nodes, which must not land in this machine's /dev.
PRIVATE_DEV = """
mount -t tmpfs none /dev && mkdir /dev/shm && cd /dev && mknod -m 666 null c 1 3 &&
mknod -m 666 zero c 1 5 && mknod -m 666 random c 1 8 && mknod -m 666 urandom c 1 9 &&
cd "$OLDPWD" && exec "$@"
"""


@pytest.fixture
def node():
    # Not tmp_path, which the server of a client that is not root cannot enter.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        SimulatedGpus.create(Path(folder, "gpus"), [h100()]).write_kernel_files(folder)
        yield Path(folder)


def run_checks(node, *python_options, prefix=(), **variables):
    variables |= {"HOST_ROOT": str(node), "SIMULATED_GPU_DIR": str(node / "gpus")}
    result = subprocess.run(
        [*prefix, sys.executable, *python_options, "-m", "tests.gpu"],
        env={"PATH": os.environ["PATH"], **variables},
        cwd=CHECKOUT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 1, result.stdout
    assert "Traceback" not in result.stdout
    return result.stdout


def test_with_no_driver_it_says_so_and_needs_no_package(node):
    assert "no usable GPU: DriverNotFound" in run_checks(node, "-S")


def test_with_no_gpu_it_says_so(node):
    install_driver("gke-cos", node)
    SimulatedGpus(node / "gpus").unload_driver()

    assert re.search(r"FAIL  Discovery: DriverNotLoaded.*\n.*no usable GPU", run_checks(node))


def test_missing_packages_are_named_with_the_way_to_supply_them(node):
    install_driver("gke-cos", node)

    output = run_checks(node, "-S")

    assert re.search(r"lacks nvidia-ml-py==\S+ and pydantic==", output)
    assert "make test-gpu WHEELS=" in output


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="is for machines with no GPU")
def test_clients_in_pods_get_as_far_as_the_missing_gpu(node):
    install_driver("talos-1.13", node)

    output = run_checks(node, prefix=["unshare", "--mount", "sh", "-c", PRIVATE_DEV, "sh"])

    for line in (
        r"PASS  Discovery: .*gpu-0 \(NVIDIA H100",
        r"NOTE  Each client has its own PID, IPC and mount namespaces",
        r"PASS  The CDI spec's paths: .*/dev/nvidia0",
        r"FAIL  A client of a plain claim .*\(1 inside\).*cuInit gave CUDA_ERROR_NO_DEVICE",
        r"FAIL  Two MPS clients .*cuInit gave CUDA_ERROR_MPS_CONNECTION_FAILED",
        r"FAIL  An MPS client that is not root: .*UID 1000; cuInit gave CUDA_ERROR_MPS_CONN",
        r"PASS  The supervisor starts the daemon, and stops it",
        r"FAIL  Two claims on one GPU.*cuInit gave CUDA_ERROR_MPS_CONNECTION_FAILED",
        r"no CUDA-capable device is detected",
    ):
        assert re.search(line, output), f"{line}\n{output}"
