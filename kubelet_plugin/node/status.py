"""The GpuNode's status, as a pure function of what the plugin knows."""

from dra_driver.models.gpu_node import GpuNodeStatus, PluginPod
from dra_driver.models.inventory import Inventory
from dra_driver.problems import Problem
from kubelet_plugin.hardware.monitor import Hardware
from kubelet_plugin.node.view import NodeView
from kubelet_plugin.reasons import NodeReason


def device_plugin_problems(node: NodeView) -> tuple[Problem, ...]:
    if not node.device_plugin_resources:
        return ()
    return (
        Problem(
            NodeReason.DEVICE_PLUGIN,
            f"a device plugin offers {', '.join(node.device_plugin_resources)} on this node, "
            "so each GPU would be given out twice",
            "on GKE give the node pool the label gke-no-default-nvidia-gpu-device-plugin=true, "
            "with the GPU Operator set devicePlugin.enabled=false, "
            "or accept the risk with the Helm value allowDevicePlugin=true",
        ),
    )


def gpu_node_status(
    hardware: Hardware,
    *,
    blocking: tuple[Problem, ...],
    warnings: tuple[Problem, ...],
    pod: PluginPod | None,
) -> GpuNodeStatus:
    inventory = hardware.inventory or Inventory()
    if inventory.offers:
        problems = blocking + hardware.problems + warnings
    else:
        problems = hardware.problems + blocking + warnings
    return GpuNodeStatus(
        ready=bool(inventory.offers) and not blocking,
        reason=problems[0].reason if problems else "Ready" if inventory.offers else "",
        problems=tuple(Problem(str(p.reason), p.message, p.remedy) for p in problems),
        gpu_count=len(inventory.gpus),
        driver_root=str(hardware.files.root.host_path) if hardware.files else None,
        inventory=inventory,
        faults=hardware.faults,
        plugin_pod=pod,
    )
