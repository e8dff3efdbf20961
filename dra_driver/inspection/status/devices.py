"""A node's GPUs, from whichever of its GpuNode, its slices and its claims could be read."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from dra_driver.inspection.cluster.claims import Holding
from dra_driver.inspection.cluster.nodes import GpuHost, gpu_name
from dra_driver.inspection.cluster.pools import Offer
from dra_driver.inspection.status.claims import describe_claim
from dra_driver.inspection.status.view import DeviceView, Use
from dra_driver.models.inventory import Device
from dra_driver.models.quantity import MIB
from dra_driver.models.shapes import Shape, any_size_capacity, parse_name


@dataclass
class _Unit:
    """A GPU or a MIG device, with every part or share of it."""

    name: str
    offers: list[Offer] = field(default_factory=list)
    holdings: list[Holding] = field(default_factory=list)
    exists: bool = False  # the GpuNode lists it

    @property
    def is_placement(self) -> bool:
        return bool(self.offers and self.offers[0].counters)

    @property
    def taken(self) -> list[Holding]:
        return [each for each in self.holdings if not each.allocation.admin_access]

    def attribute(self, name: str) -> Any:
        return self.offers[0].attribute(name) if self.offers else None


def describe_gpus(host: GpuHost, namespace: str | None) -> tuple[DeviceView, ...]:
    """Only the claims of `namespace` are listed, but all are counted."""
    gpus: dict[str, dict[str, _Unit]] = {}

    def unit(published: str) -> _Unit:
        name = parse_name(published)[0]
        return gpus.setdefault(gpu_name(name), {}).setdefault(name, _Unit(name))

    for gpu in host.report.plugin.inventory.gpus if host.report else ():
        gpus[gpu.name] = {it.name: _Unit(it.name, exists=True) for it in gpu.devices}
    for offer in host.pool.offers.values() if host.pool else ():
        unit(offer.name).offers.append(offer)
    for holding in host.holdings:
        unit(holding.allocation.device).holdings.append(holding)
    in_order = sorted(gpus, key=lambda name: (len(name), name))
    return tuple(_describe_gpu(name, gpus[name], host, namespace) for name in in_order)


def _describe_gpu(
    name: str, units: dict[str, _Unit], host: GpuHost, namespace: str | None
) -> DeviceView:
    whole = units.pop(name, None)
    gpus = host.report.plugin.inventory.gpus if host.report else ()
    gpu = next((each for each in gpus if each.name == name), None)
    carvable = bool(gpu and gpu.partitioning) or any(it.is_placement for it in units.values())
    if whole and (whole.taken or not (units or carvable)):
        return _describe_unit(whole, host, namespace)
    shown = [it for it in units.values() if it.exists or it.holdings or not it.is_placement]
    shown.sort(key=lambda it: it.name.rpartition("-")[2])  # by its place on the GPU
    parts = tuple(_describe_unit(it, host, namespace) for it in shown)
    memory, compute = _sums(parts, [it for it in units.values() if it.is_placement])
    any_part = next(iter(units.values()), _Unit(name))
    faults = [fault.message for fault in host.faults_of_gpu(name)]
    is_known = bool(gpu or any_part.offers)
    return DeviceView(
        name=name,
        model=gpu.product_name if gpu else any_part.attribute("productName"),
        uuid=gpu.uuid if gpu else any_part.attribute("parentUUID"),
        health=_health(faults, is_known=gpu is not None),
        faults=tuple(faults),
        sharing="DynamicMIG" if carvable else "MIG",
        memory_bytes=memory if is_known else None,
        compute_percent=compute if is_known else None,
        mig_devices=parts,
    )


def _sums(parts: tuple[DeviceView, ...], placements: list[_Unit]) -> tuple[Use | None, Use | None]:
    """Of all the GPU's MIG devices, or of its largest placement if that is more."""
    memory = [it.memory_bytes for it in parts if it.memory_bytes]
    largest = max((_offered_memory(it, None) or 0 for it in placements), default=0)
    total = max(largest, sum(it.total or 0 for it in memory))
    slices = max(
        max((_slices(it.name) for it in placements), default=0),
        sum(_slices(it.name) for it in parts),
    )
    compute = sum(_slices(it.name) * it.compute_percent.given for it in parts if it.compute_percent)
    return (
        Use(given=sum(it.given for it in memory), total=total) if total else None,
        Use(given=compute // slices, total=100) if slices else None,
    )


def _slices(name: str) -> int:
    """A profile begins with its number of compute slices."""
    number = re.search(r"-mig-([0-9]+)", name)
    return int(number[1]) if number else 1


def _describe_unit(unit: _Unit, host: GpuHost, namespace: str | None) -> DeviceView:
    device = host.device(unit.name)
    shape, policy = _shape(unit, host)
    total = _memory(device, shape) if device else _offered_memory(unit, shape)
    by_claim: dict[str, list[Holding]] = {}
    for holding in unit.holdings:
        by_claim.setdefault(str(holding.claim), []).append(holding)
    claims = [describe_claim(by_claim[name], total) for name in sorted(by_claim)]
    listed = tuple(claim for claim in claims if namespace in (None, claim.namespace))
    faults = [fault.message for fault in host.faults_of(unit.name)]
    faults = faults or [f"tainted {it}" for offer in unit.offers[:1] for it in offer.taints]
    memory = Use(given=sum(claim.memory_bytes or 0 for claim in claims), total=total)
    compute = Use(given=sum(claim.compute_percent or 0 for claim in claims), total=100)
    parts = Use(given=len(unit.taken), total=shape.replicas) if shape and shape.replicas else None
    if parts and parts.total:  # each claim's figure is rounded down
        memory = Use(given=(total or 0) * parts.given // parts.total, total=total)
        compute = Use(given=100 * parts.given // parts.total, total=100)
    has_limits = not shape or shape.strategy == "MPS"
    return DeviceView(
        name=unit.name,
        model=_model(device)
        if device
        else unit.attribute("profile") or unit.attribute("productName"),
        uuid=device.uuid if device and "/" not in device.uuid else unit.attribute("uuid"),
        health=_health(faults, is_known=device is not None),
        faults=tuple(faults),
        sharing=shape.strategy if shape else "Whole",
        policy=policy,
        memory_bytes=memory if has_limits and (total or memory.given) else None,
        compute_percent=compute if has_limits else None,
        parts=parts,
        claims=listed,
        other_claims=len(claims) - len(listed),
    )


def _shape(unit: _Unit, host: GpuHost) -> tuple[Shape | None, str | None]:
    """With its policy's name. While a policy changes, the shape that claims still hold."""
    entries = host.report.controller.sharing if host.report else ()
    entry = next((each for each in entries if each.device == unit.name), None)
    names = [*(each.allocation.device for each in unit.taken), *(it.name for it in unit.offers)]
    shape = parse_name(names[0])[1] if names else entry.shape if entry else None
    policy = entry.policy if entry else unit.attribute("sharingPolicy")
    return shape, policy if shape else None


def _model(device: Device) -> str | None:
    return device.mig.profile if device.mig else device.gpu.product_name


def _memory(device: Device, shape: Shape | None) -> int | None:
    if shape and shape.replicas is None:
        return any_size_capacity(device).memory_mib * MIB or None
    return device.memory_bytes


def _offered_memory(unit: _Unit, shape: Shape | None) -> int | None:
    capacity = unit.offers[0].capacity.get("memory") if unit.offers else None
    parts = shape.replicas if shape and shape.strategy == "MPS" else None
    return capacity.total * (parts or 1) if capacity else None


def _health(faults: list[str], *, is_known: bool) -> Literal["Healthy", "Unhealthy", "Unknown"]:
    return "Unhealthy" if faults else "Healthy" if is_known else "Unknown"
