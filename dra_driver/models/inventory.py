"""A node's GPUs as NVML reports them. What could not be read is None."""

import re
from enum import StrEnum
from functools import cached_property

from dra_driver.models.base import Model


class MigDevice(Model):
    uuid: str
    profile: str  # 1g.5gb, 1g.5gb+me, 1c.3g.20gb
    profile_id: int
    placement_start: int
    placement_size: int
    gpu_instance_id: int
    compute_instance_id: int
    memory_bytes: int | None = None
    multiprocessors: int | None = None
    copy_engines: int | None = None
    decoders: int | None = None
    encoders: int | None = None
    jpeg_engines: int | None = None
    ofa_engines: int | None = None


class Gpu(Model):
    uuid: str
    index: int
    minor: int | None = None
    product_name: str | None = None
    brand: str | None = None
    architecture: str | None = None
    cuda_compute_capability: str | None = None  # 8.0
    memory_bytes: int | None = None
    pci_bus_id: str | None = None  # 0000:3b:00.0
    pcie_root: str | None = None
    numa_node: int | None = None
    addressing_mode: str | None = None
    mig_enabled: bool = False
    mig_devices: tuple[MigDevice, ...] = ()

    @property
    def name(self) -> str:
        return f"gpu-{self.index if self.minor is None else self.minor}"


class Device(Model):
    """What a claim can be given: a whole GPU, or one MIG device of it."""

    name: str
    gpu: Gpu
    mig: MigDevice | None = None

    @property
    def uuid(self) -> str:
        return (self.mig or self.gpu).uuid

    @property
    def memory_bytes(self) -> int | None:
        return (self.mig or self.gpu).memory_bytes


class Inventory(Model):
    driver_version: str | None = None  # as NVML spells it: 550.163.01
    cuda_driver_version: str | None = None  # 12.4
    gpus: tuple[Gpu, ...] = ()

    @cached_property
    def devices(self) -> dict[str, Device]:
        """By published name. A GPU in MIG mode offers only its MIG devices."""
        return {device.name: device for gpu in self.gpus for device in _devices_of(gpu)}


class FaultKind(StrEnum):
    """Also the key of the device's taint, after `gpu.nvidia.com/`."""

    XID = "xid"
    ECC = "ecc"
    GPU_LOST = "gpu-lost"
    RESET_REQUIRED = "reset-required"


class Fault(Model):
    """Why a GPU with all its MIG devices, or one MIG device, must take no new claims."""

    uuid: str
    kind: str
    value: str = ""  # the XID
    message: str

    def affects(self, device: Device) -> bool:
        return self.uuid in (device.uuid, device.gpu.uuid)


def _devices_of(gpu: Gpu) -> list[Device]:
    if not gpu.mig_enabled:
        return [Device(name=gpu.name, gpu=gpu)]
    devices = []
    for mig in gpu.mig_devices:
        profile = re.sub(r"[^a-z0-9]", "-", mig.profile.lower().replace(".", ""))
        name = f"{gpu.name}-mig-{profile}-{mig.profile_id}-{mig.placement_start}"
        # Equal compute instances inside one GPU instance would share NVIDIA's name.
        if mig.compute_instance_id:
            name += f"-ci{mig.compute_instance_id}"
        devices.append(Device(name=name, gpu=gpu, mig=mig))
    return devices
