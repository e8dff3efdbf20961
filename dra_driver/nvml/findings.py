"""What NVML said, parsed."""

from dataclasses import dataclass
from typing import NamedTuple

from dra_driver.models.base import Model
from dra_driver.models.inventory import Gpu

# By NVML's recovery action. It has one more, about the IMEX domain, which is no fault of the GPU.
_RECOVERY_ACTIONS = {
    1: "a GPU reset",
    2: "a reboot of the node",
    3: "its peer-to-peer traffic to be drained",
    4: "a drain and a GPU reset",
    6: "a reset of its PCIe bus",
    7: "a reboot of the system",
}


class Driver(Model):
    count: int
    driver_version: str | None = None
    cuda_driver_version: str | None = None


class Gap(Model):
    """A fact that the GPU has, but did not give. `subject` is a field of Gpu where it has one."""

    subject: str
    code: int
    text: str


class Vitals(Model):
    recovery_action: int = 0
    uncorrectable_errors: int = 0
    mig_mode_pending: bool = False  # a change that takes effect at the next reset

    @property
    def needs(self) -> str | None:
        return _RECOVERY_ACTIONS.get(self.recovery_action)


class Look(Model):
    gpu: Gpu
    gaps: tuple[Gap, ...] = ()
    vitals: Vitals = Vitals()
    nvlink_ends: tuple[str, ...] = ()  # PCI addresses, and `switch`


@dataclass(frozen=True)
class Failure:
    """The GPU at an index gave nothing at all."""

    code: int
    text: str


class Survey(NamedTuple):
    driver: Driver
    results: dict[int, Look | Failure]  # by NVML index; not always every GPU
    asked_at: float = 0.0  # a time.monotonic() value


class GpuProcess(Model):
    uuid: str  # of the GPU, or in MIG mode of the MIG device
    pid: int  # in the host's namespace
    memory_bytes: int | None = None


class GpuEvent(Model):
    uuid: str
    xid: int | None = None  # None: a double-bit ECC error
    gpu_instance_id: int | None = None
