"""The status of a GpuNode: what a node's plugin tells the controller and the operator."""

from dra_driver.models.base import Model
from dra_driver.models.inventory import Fault, Inventory
from dra_driver.models.shapes import Shape
from dra_driver.problems import Problem


class PluginPod(Model):
    name: str
    uid: str


class GpuNodeStatus(Model):
    # Whether the node's devices may be offered. If not, `reason` is that of the first problem.
    ready: bool = False
    reason: str = ""
    problems: tuple[Problem, ...] = ()
    gpu_count: int = 0
    driver_root: str | None = None
    inventory: Inventory = Inventory()
    faults: tuple[Fault, ...] = ()
    # None for a plugin outside any pod, which clears `ready` when it stops.
    plugin_pod: PluginPod | None = None


class DeviceSharing(Model):
    """The policy that applies to one GPU or MIG device."""

    device: str
    policy: str
    shape: Shape
    device_class_name: str | None = None
    multi_user: bool = False
    shm_mib: int | None = None


class ControllerStatus(Model):
    """The keys of the same status that the controller writes, and the plugin leaves alone."""

    # Written before the slices, and kept while an allocation names the shape: a withdrawn device's
    # attributes could not tell the plugin how to start its daemon.
    sharing: tuple[DeviceSharing, ...] = ()
    notices: tuple[Problem, ...] = ()
