"""A shared device as the scheduler sees it: equal parts, or one device with capacity to draw on."""

from controller.slices.devices import canonical_quantity, describe_device
from dra_driver.kube.client import Json
from dra_driver.models.gpu_node import DeviceSharing
from dra_driver.models.inventory import Device, Fault, Inventory
from dra_driver.models.quantity import MIB
from dra_driver.models.shapes import any_size_capacity, equal_parts


def describe_shares(
    device: Device, inventory: Inventory, faults: list[Fault], sharing: DeviceSharing
) -> list[Json]:
    whole, shape = describe_device(device, inventory, faults), sharing.shape
    part = {key: value for key, value in whole.items() if key != "capacity"}
    part["attributes"] = whole["attributes"] | _attributes(device, sharing)
    if shape.replicas is None:
        part |= {"allowMultipleAllocations": True, "capacity": _consumable(device)}
    elif device.memory_bytes:
        # Time-slicing sets no limit, so each part sees all of the memory.
        ways = shape.replicas if shape.strategy == "MPS" else 1
        memory_bytes = equal_parts(device, ways).memory_mib * MIB
        part["capacity"] = {"memory": {"value": canonical_quantity(memory_bytes)}}
    return [part | {"name": name} for name in shape.names(device.name)]


def _attributes(device: Device, sharing: DeviceSharing) -> Json:
    attributes: Json = {
        "sharingStrategy": {"string": sharing.shape.strategy},
        "sharingPolicy": {"string": sharing.policy},
        "parentUUID": {"string": device.gpu.uuid},
    }
    if sharing.shape.replicas:
        attributes["replicas"] = {"int": sharing.shape.replicas}
    if sharing.device_class_name:
        # Another type keeps it out of gpu.nvidia.com, even where NVIDIA's chart owns that class.
        attributes["type"] = {"string": "shared-mig" if device.mig else "shared-gpu"}
        attributes["deviceClassName"] = {"string": sharing.device_class_name}
    return attributes


def _consumable(device: Device) -> Json:
    """What a claim leaves out, it gets all of. It counts as one MPS client unless it says more."""
    total = any_size_capacity(device)
    capacity = {
        "compute": _in_steps(total.compute, 1, default=total.compute),
        "clients": _in_steps(total.clients, 1, default=1),
    }
    if memory_bytes := total.memory_mib * MIB:
        capacity["memory"] = _in_steps(memory_bytes, MIB, default=memory_bytes)
    return capacity


def _in_steps(total: int, step: int, *, default: int) -> Json:
    valid = {"min": canonical_quantity(step), "step": canonical_quantity(step)}
    return {
        "value": canonical_quantity(total),
        "requestPolicy": {"default": canonical_quantity(default), "validRange": valid},
    }
