"""One device as the scheduler sees it, with the attributes and capacities of NVIDIA's driver."""

import re
from collections.abc import Iterable
from functools import lru_cache

from dra_driver.kube.client import Json
from dra_driver.models.inventory import Device, Fault, Inventory, MigDevice
from dra_driver.models.quantity import MIB
from dra_driver.names import DRIVER_NAME

_MAX_VALUE_BYTES = 64
_MAX_ENTRIES = 32  # attributes and capacities together
_MAX_TAINTS = 4  # before Kubernetes 1.35


def describe_device(device: Device, inventory: Inventory, faults: Iterable[Fault] = ()) -> Json:
    """In the shape of resource.k8s.io/v1. Each fault becomes a taint."""
    attributes = _attributes(device, inventory)
    amounts = _mig_amounts(device.mig) if device.mig else {"memory": device.gpu.memory_bytes}
    if device.mig and not device.on_demand:
        first, size = max(0, device.mig.placement_start), device.mig.placement_size
        amounts |= {f"memorySlice{first + n}": 1 for n in range(min(size, _MAX_ENTRIES))}
    known = [(name, amount) for name, amount in amounts.items() if amount is not None]
    capacity = {
        name: {"value": canonical_quantity(amount)}
        for name, amount in known[: _MAX_ENTRIES - len(attributes)]
    }
    fields = {"attributes": attributes, "capacity": capacity, "taints": _taints(faults)}
    return {"name": device.name} | {key: value for key, value in fields.items() if value}


@lru_cache(maxsize=256)
def strict_semver(text: str | None) -> str | None:
    """`550.163.01` gives `550.163.1`, and `8.0` gives `8.0.0`. None if nothing can stand for it.

    One bad version attribute makes the API server reject the whole slice.
    """
    if not re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,18}){0,2}", text := (text or "").strip()):
        return None
    parts = [str(int(part)) for part in text.split(".")]
    return ".".join([*parts, "0", "0"][:3])


@lru_cache(maxsize=256)
def canonical_quantity(amount: int) -> str:
    """Spelled as the API server stores it, so that a stored slice equals the one that was sent."""
    base, suffixes = (1024, ("Ki", "Mi", "Gi", "Ti")) if amount % 1024 == 0 else (1000, "kMGT")
    suffix = ""
    for larger in suffixes:
        if amount == 0 or amount % base:
            break
        amount, suffix = amount // base, larger
    return f"{amount}{suffix}"


def _attributes(device: Device, inventory: Inventory) -> Json:
    gpu, mig = device.gpu, device.mig
    strings = {
        "type": "mig" if mig else "gpu",
        "uuid": None if device.on_demand else device.uuid,
        "sharingStrategy": "None",
        "parentUUID": gpu.uuid if mig else None,
        "profile": mig.profile if mig else None,
        "nvlinkGroup": None if mig else gpu.nvlink_group,
        "productName": gpu.product_name,
        "brand": gpu.brand,
        "architecture": gpu.architecture,
        "addressingMode": gpu.addressing_mode,
        "resource.kubernetes.io/pciBusID": gpu.pci_bus_id,
        "resource.kubernetes.io/pcieRoot": gpu.pcie_root,
    }
    versions = {
        "cudaComputeCapability": strict_semver(gpu.cuda_compute_capability),
        "cudaDriverVersion": strict_semver(inventory.cuda_driver_version),
        "driverVersion": strict_semver(inventory.driver_version),
    }
    attributes: Json = {name: {"string": _clip(text)} for name, text in strings.items() if text}
    attributes |= {name: {"version": version} for name, version in versions.items() if version}
    if gpu.numa_node is not None and gpu.numa_node >= 0:
        attributes["resource.kubernetes.io/numaNode"] = {"int": gpu.numa_node}
    return attributes


def _mig_amounts(mig: MigDevice) -> dict[str, int | None]:
    return {
        "memory": None if mig.memory_bytes is None else mig.memory_bytes // MIB * MIB,
        "multiprocessors": mig.multiprocessors,
        "copyEngines": mig.copy_engines,
        "decoders": mig.decoders,
        "encoders": mig.encoders,
        "jpegEngines": mig.jpeg_engines,
        "ofaEngines": mig.ofa_engines,
    }


def _taints(faults: Iterable[Fault]) -> list[Json]:
    # One taint for each kind, with the first fault's value: a storm of XIDs is one write.
    values: dict[str, str] = {}
    for fault in faults:
        values.setdefault(_label_text(fault.kind) or "fault", _label_text(fault.value))
    return [
        {"key": f"{DRIVER_NAME}/{kind}", "effect": "NoSchedule"}
        | ({"value": value} if value else {})
        for kind, value in sorted(values.items())[:_MAX_TAINTS]
    ]


def _clip(text: str) -> str:
    if len(text) <= _MAX_VALUE_BYTES and text.isascii():
        return text
    return text.encode()[:_MAX_VALUE_BYTES].decode(errors="ignore")


def _label_text(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "-", text)[:63].strip("_.-")
