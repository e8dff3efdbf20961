"""The shapes in which a shared device is published, and what each has to give.

A published name carries its shape, so the plugin plans from an allocation alone, and cannot
disagree with the controller: `gpu-0` is whole, `gpu-0-mps-3-of-8` and `gpu-0-ts-3-of-6` are equal
parts, counted from 1, and `gpu-0-mps` is given out in any size.
"""

import re
from dataclasses import dataclass
from typing import Literal

from dra_driver.models.base import Model
from dra_driver.models.inventory import Device
from dra_driver.models.quantity import MIB

Strategy = Literal["MPS", "TimeSlicing"]

_SHARED_NAME = re.compile(r"(.+)-(?:mps|(mps|ts)-([1-9][0-9]{0,3})-of-([1-9][0-9]{0,3}))")
_SERVER_MIB = 512
_COMPUTE_SLICES = 7


class Shape(Model):
    strategy: Strategy
    replicas: int | None = None  # None: any size, under MPS

    def names(self, device_name: str) -> list[str]:
        if self.replicas is None:
            return [f"{device_name}-mps"]
        tag = "mps" if self.strategy == "MPS" else "ts"
        parts = range(1, self.replicas + 1)
        return [f"{device_name}-{tag}-{part}-of-{self.replicas}" for part in parts]


def parse_name(published: str) -> tuple[str, Shape | None]:
    """The name of the GPU or MIG device, and its shape, which is None if it is whole."""
    match = _SHARED_NAME.fullmatch(published)
    if match is None:
        return published, None
    name, tag, part, replicas = match.groups()
    if tag is None:
        return name, Shape(strategy="MPS")
    if int(part) > int(replicas):
        return published, None
    return name, Shape(strategy="MPS" if tag == "mps" else "TimeSlicing", replicas=int(replicas))


@dataclass(frozen=True)
class Amounts:
    """Of the capacities `memory`, `compute` and `clients`."""

    memory_mib: int  # 0 where NVML has no figure
    compute: int  # a percentage
    clients: int


def any_size_capacity(device: Device) -> Amounts:
    """All that claims can draw on, with room left for the MPS server's own memory."""
    total_mib = (device.memory_bytes or 0) // MIB
    return Amounts(total_mib - min(_SERVER_MIB, total_mib // 16), 100, most_clients(device))


def equal_parts(device: Device, replicas: int, count: int = 1) -> Amounts:
    total_mib = (device.memory_bytes or 0) // MIB
    return Amounts(total_mib * count // replicas, max(1, 100 * count // replicas), count)


def most_clients(device: Device) -> int:
    """How many processes one MPS server takes."""
    if not is_volta_or_later(device):
        return 16
    if device.mig is None:
        return 48
    # The limit shrinks with the instance, whose profile begins with its number of slices.
    slices = re.match(r"[0-9]+", device.mig.profile)
    return min(48, 48 * int(slices[0] if slices else 1) // _COMPUTE_SLICES)


def is_volta_or_later(device: Device) -> bool:
    """Before Volta, MPS has neither limits nor a multi-user mode. Unknown counts as later."""
    capability = device.gpu.cuda_compute_capability
    return not capability or int(capability.partition(".")[0]) >= 7
