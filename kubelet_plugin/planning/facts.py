"""What a plan depends on, beside the claim."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dra_driver.models.claims import AllocatedDevice
from dra_driver.models.gpu_node import DeviceSharing
from dra_driver.models.inventory import Device, Fault, Inventory
from dra_driver.models.shapes import Shape, parse_name


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The operator's choices."""

    mps: bool = True
    time_slicing: bool = True
    shm_mib: int


@dataclass(frozen=True, kw_only=True)
class NodeFacts:
    name: str
    boot_id: str
    inventory: Inventory
    faults: tuple[Fault, ...] = ()
    rules: Rules
    sharing: Mapping[str, DeviceSharing] = field(default_factory=dict)  # by device name


@dataclass(frozen=True)
class Grant:
    """A result of the allocation, with the device that it names."""

    allocation: AllocatedDevice
    device: Device

    @property
    def shape(self) -> Shape | None:
        """None also for admin access, which looks at the device and takes no share of it."""
        return None if self.allocation.admin_access else parse_name(self.allocation.device)[1]
