"""What preparing needs of the node, behind one interface."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from dra_driver.driver_root import DriverFiles
from dra_driver.models.gpu_node import DeviceSharing
from dra_driver.models.inventory import Fault, Inventory
from dra_driver.models.partitions import Slot
from dra_driver.nvml.modes import ComputeMode
from dra_driver.problems import ProblemError
from kubelet_plugin.claims.calls import Call
from kubelet_plugin.hardware.monitor import Carved, Hardware
from kubelet_plugin.node.view import NodeView
from kubelet_plugin.planning.facts import NodeFacts, Rules
from kubelet_plugin.reasons import ClaimReason, NodeReason


class Gpus(Protocol):
    def current(self, timeout_seconds: float) -> Hardware: ...
    def compute_mode(self, uuid: str) -> ComputeMode | None: ...
    def set_compute_mode(self, uuid: str, mode: ComputeMode) -> bool: ...
    def set_time_slice(self, uuid: str, level: int) -> None: ...
    def track_carved(self, carved: Callable[[], Carved]) -> None: ...
    def look_again(self, uuid: str) -> None: ...
    def create_instance(self, uuid: str, slot: Slot) -> None: ...
    def destroy_instance(self, uuid: str, slot: Slot) -> None: ...
    def set_mig_mode(self, uuid: str, enabled: bool) -> None: ...


@dataclass(frozen=True)
class Driver:
    """A driver that works."""

    files: DriverFiles
    inventory: Inventory
    faults: tuple[Fault, ...]


@dataclass(frozen=True, kw_only=True)
class Machine:
    name: str
    boot_id: str
    rules: Rules
    gpus: Gpus
    view: Callable[[float], NodeView | None]  # waits up to so many seconds for the first sight
    claims_in_use: Callable[[], set[str]]
    sharing: Callable[[], Mapping[str, DeviceSharing]] = dict

    def driver(self, call: Call) -> Driver:
        hardware = self.gpus.current(call.remaining_seconds)
        if hardware.files and hardware.inventory:
            return Driver(hardware.files, hardware.inventory, hardware.faults)
        if hardware.problems:
            raise ProblemError.of(hardware.problems[0])
        raise ProblemError(
            ClaimReason.BUSY, "the GPUs are still being read", "the kubelet tries again by itself"
        )

    def facts(self, driver: Driver) -> NodeFacts:
        return NodeFacts(
            name=self.name,
            boot_id=self.boot_id,
            inventory=driver.inventory,
            faults=driver.faults,
            rules=self.rules,
            sharing=self.sharing(),
        )

    def node(self, call: Call) -> NodeView:
        if view := self.view(call.remaining_seconds):
            return view
        raise node_not_found(self.name)


def node_not_found(name: str) -> ProblemError:
    return ProblemError(
        NodeReason.NODE_NOT_FOUND,
        f"the API server has not shown the plugin a Node named {name}",
        "check NODE_NAME, and that the kubelet has registered",
    )
