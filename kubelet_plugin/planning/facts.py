"""What a plan depends on, beside the claim."""

from dataclasses import dataclass

from dra_driver.models.claims import AllocatedDevice
from dra_driver.models.inventory import Device, Fault, Inventory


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


@dataclass(frozen=True)
class Grant:
    """A result of the allocation, with the device that it names."""

    allocation: AllocatedDevice
    device: Device
