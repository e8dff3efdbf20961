"""The device nodes that a container needs, whether or not the host's /dev has them yet."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from dra_driver.driver_root import DriverFiles
from dra_driver.models.inventory import Device, MigDevice
from dra_driver.problems import Problem, ProblemError
from kubelet_plugin.cdi.edits import DeviceNode, Edits
from kubelet_plugin.cdi.kernel import Kernel, node_at, request_module
from kubelet_plugin.cdi.reasons import CdiReason

# Linux's list of devices reserves these. The other majors are handed out as modules load.
_NVIDIA_MAJOR, _MODESET_MINOR, _CONTROL_MINOR = 195, 254, 255
_MODULE_RETRY_SECONDS = 10.0

_NO_UVM = Problem(
    CdiReason.UVM_MODULE_NOT_LOADED.value,
    "the kernel module nvidia-uvm is not loaded and could not be, so containers get no "
    "/dev/nvidia-uvm and CUDA cannot start in them",
    "run `modprobe nvidia-uvm` on the node and load it at boot (Talos: list nvidia_uvm in "
    "machine.kernel.modules), then restart the pods that use its GPUs",
)


class DeviceNodes:
    def __init__(
        self,
        host_root: Path,
        alt_proc_devices: str | None = None,
        load_module: Callable[[str], None] = request_module,
    ) -> None:
        self._kernel = Kernel(host_root, alt_proc_devices)
        self._load_module = load_module
        self._loading = threading.Lock()
        self._next_load = 0.0

    def common(self, files: DriverFiles) -> Edits:
        """What every GPU's container needs."""
        majors = self._kernel.majors()
        control = DeviceNode("/dev/nvidiactl", _NVIDIA_MAJOR, _CONTROL_MINOR)
        if self._platform_nodes(files):
            # Jetson has the control node for its display driver; neither platform has UVM.
            return self._edits([control] if self._existing(control.path, files) else [], files)
        nodes = [control]
        if (uvm := self._uvm_major(majors, files)) is not None:
            nodes += [
                DeviceNode("/dev/nvidia-uvm", uvm, 0),
                DeviceNode("/dev/nvidia-uvm-tools", uvm, 1),
            ]
        if "nvidia-modeset" in majors or self._existing("/dev/nvidia-modeset", files):
            nodes.append(DeviceNode("/dev/nvidia-modeset", _NVIDIA_MAJOR, _MODESET_MINOR))
        return self._edits(nodes, files)

    def of(self, device: Device, files: DriverFiles) -> Edits:
        """What opens this device and no other. Never empty."""
        gpu = device.gpu
        nodes = self._platform_nodes(files)
        if gpu.minor is not None:
            nodes.append(DeviceNode(f"/dev/nvidia{gpu.minor}", _NVIDIA_MAJOR, gpu.minor))
            if device.mig:
                nodes += self._capability_nodes(device.name, gpu.minor, device.mig, files)
        elif not nodes or device.mig:
            raise ProblemError(
                CdiReason.DEVICE_NODE_UNKNOWN,
                f"NVML gives no minor number for {device.name} ({gpu.uuid}), and the node has "
                "neither WSL2's /dev/dxg nor Jetson's /dev/nvgpu to reach it through",
                "check that `nvidia-smi -q` shows a minor number; on WSL2, or where the node is "
                "itself a container, pass those devices to the node",
            )
        if gpu.pci_bus_id:
            nodes += self._kernel.drm_nodes(gpu.pci_bus_id)
        return self._edits(nodes, files)

    def problems(self, files: DriverFiles) -> tuple[Problem, ...]:
        """What `common` has to go without."""
        if self._platform_nodes(files):
            return ()
        return (_NO_UVM,) if self._uvm_major(self._kernel.majors(), files) is None else ()

    def _platform_nodes(self, files: DriverFiles) -> list[DeviceNode]:
        # Only on these two platforms do the driver's file names carry no version.
        if files.version is not None:
            return []
        return self._kernel.wsl_nodes() or self._kernel.tegra_nodes()

    def _uvm_major(self, majors: dict[str, int], files: DriverFiles) -> int | None:
        # The kernel's list comes first: a node in /dev outlives its module, and its old major
        # may now be another driver's.
        if "nvidia-uvm" not in majors:
            # On a plain host the first CUDA program loads it, which a container cannot do.
            with self._loading:
                if time.monotonic() >= self._next_load:
                    self._load_module("nvidia_uvm")
                    self._next_load = time.monotonic() + _MODULE_RETRY_SECONDS
            majors = self._kernel.majors()
        return self._major(majors, "nvidia-uvm", "/dev/nvidia-uvm", files)

    def _capability_nodes(
        self, name: str, gpu_minor: int, mig: MigDevice, files: DriverFiles
    ) -> list[DeviceNode]:
        majors = self._kernel.majors()
        gpu_instance = f"gi{mig.gpu_instance_id}"
        nodes = []
        for instance in (gpu_instance, f"{gpu_instance}/ci{mig.compute_instance_id}"):
            minor = self._kernel.capability_minor(gpu_minor, instance)
            path = f"/dev/nvidia-caps/nvidia-cap{minor}"
            major = self._major(majors, "nvidia-caps", path, files)
            if minor is None or major is None:
                lacking = (
                    f"/proc/driver/nvidia-caps/mig-minors has no gpu{gpu_minor}/{instance}/access"
                    if minor is None
                    else "/proc/devices has no nvidia-caps"
                )
                raise ProblemError(
                    CdiReason.DEVICE_NODE_UNKNOWN,
                    f"the capability device of {name} is unknown: the node's {lacking}",
                    "check that the nvidia module is loaded without nv_cap_enable_devfs=0, and "
                    "that the plugin sees the node's /proc under HOST_ROOT",
                )
            nodes.append(DeviceNode(path, major, minor))
        return nodes

    def _major(
        self, majors: dict[str, int], driver: str, path: str, files: DriverFiles
    ) -> int | None:
        if driver in majors:
            return majors[driver]
        # A sandboxed kernel may have the nodes and no list; a list that names some other
        # driver for the node's major shows that the node is stale.
        node = self._existing(path, files)
        return node.major if node and node.major not in majors.values() else None

    def _existing(self, path: str, files: DriverFiles) -> DeviceNode | None:
        """The host's node, or else the driver root's: the GPU Operator's has its own /dev."""
        if node := self._kernel.existing_node(path):
            return node
        node = node_at(f"{files.root.local_path}{path}", path)
        return node and replace(node, host_path=str(files.root.host_path / path.lstrip("/")))

    def _edits(self, nodes: list[DeviceNode], files: DriverFiles) -> Edits:
        return Edits(device_nodes=tuple(self._with_host_path(node, files) for node in nodes))

    def _with_host_path(self, node: DeviceNode, files: DriverFiles) -> DeviceNode:
        existing = self._existing(node.path, files)
        same = existing and (existing.major, existing.minor) == (node.major, node.minor)
        return existing if existing and same else node
