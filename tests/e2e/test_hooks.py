"""nvidiaCDIHookPath, with a program that records its calls in place of NVIDIA's."""

import json

import pytest

from tests.e2e.driver import on_nodes
from tests.e2e.tenant import container, whole_gpu_pod
from tests.rig.fetch.nvidia import driver_files

pytestmark = on_nodes("gke-ubuntu")


@pytest.fixture
def with_hooks(driver):
    driver.install({"nvidiaCDIHookPath": "/system/bin/nvidia-cdi-hook"})
    yield
    driver.install({"nvidiaCDIHookPath": ""})


def test_the_runtime_runs_nvidias_hooks_for_a_container_with_a_gpu(driver, with_hooks, tenant):
    containers = container("user", request="gpu"), container("bystander")

    pod = tenant.start(*whole_gpu_pod("hooked", *containers))

    lines = driver.node.machine.run("cat /run/cdi-hook-calls").splitlines()
    calls = [line.partition(" {") for line in lines]
    assert [arguments for arguments, _, _ in calls] == [
        f"enable-cuda-compat --host-driver-version={driver_files().version}",
        f"update-ldcache --folder {pod.output('user', 'echo $NVIDIA_CTK_LIBCUDA_DIR')}",
    ]
    hooked = {f"containerd://{json.loads('{' + state)['id']}" for _, _, state in calls}
    assert hooked == {pod.container_ids()["user"]}
