"""The device nodes that a container needs, whether or not the host's /dev has them yet."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from dra_driver.driver_root import DriverFiles
from dra_driver.driver_root.kernel import DeviceNode, Kernel, request_module
from dra_driver.problems import Problem, ProblemError
from kubelet_plugin.cdi.edits import Edits
from kubelet_plugin.cdi.reasons import CdiReason

if TYPE_CHECKING:
    from dra_driver.models.inventory import Device, MigDevice

# Linux's list of devices reserves this major. The others are handed out as modules load.
_NVIDIA_MAJOR = 195
_CONTROL = DeviceNode("/dev/nvidiactl", _NVIDIA_MAJOR, 255)
_MODESET = DeviceNode("/dev/nvidia-modeset", _NVIDIA_MAJOR, 254)


class DeviceNodes:
    def __init__(
        self,
        host_root: Path,
        alt_proc_devices: str | None = None,
        load_module: Callable[[str], None] = request_module,
    ) -> None:
        self._kernel = Kernel(host_root, alt_proc_devices, load_module)

    def common(self, files: DriverFiles) -> Edits:
        """What every GPU's container needs."""
        kernel = self._kernel
        if kernel.platform_nodes(files):
            # Neither WSL2 nor Jetson has UVM, and Jetson has the control node only for a display.
            has_control = kernel.existing_node(_CONTROL.path, files)
            return self._edits([_CONTROL] if has_control else [], files)
        nodes = [_CONTROL]
        if (uvm := kernel.uvm_major(files)) is not None:
            nodes += [
                DeviceNode("/dev/nvidia-uvm", uvm, 0),
                DeviceNode("/dev/nvidia-uvm-tools", uvm, 1),
            ]
        if kernel.existing_node(_MODESET.path, files) or "nvidia-modeset" in kernel.majors():
            nodes.append(_MODESET)
        return self._edits(nodes, files)

    def of(self, device: "Device", files: DriverFiles) -> Edits:
        """What opens this device. Never empty."""
        gpu = device.gpu
        nodes = self._kernel.platform_nodes(files)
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
        return self._kernel.problems(files)

    def _capability_nodes(
        self, name: str, gpu_minor: int, mig: "MigDevice", files: DriverFiles
    ) -> list[DeviceNode]:
        gpu_instance = f"gi{mig.gpu_instance_id}"
        nodes = []
        for instance in (gpu_instance, f"{gpu_instance}/ci{mig.compute_instance_id}"):
            minor = self._kernel.capability_minor(gpu_minor, instance)
            path = f"/dev/nvidia-caps/nvidia-cap{minor}"
            major = self._kernel.major("nvidia-caps", path, files)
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

    def _edits(self, nodes: list[DeviceNode], files: DriverFiles) -> Edits:
        return Edits(device_nodes=tuple(self._with_host_path(node, files) for node in nodes))

    def _with_host_path(self, node: DeviceNode, files: DriverFiles) -> DeviceNode:
        # A runtime that may not mknod, as for a pod with a user namespace, binds the host's node.
        existing = self._kernel.existing_node(node.path, files)
        if existing and (existing.major, existing.minor) == (node.major, node.minor):
            return existing
        return node
