"""Which recorded claims stand in the way of a plan."""

from collections.abc import Iterable
from dataclasses import dataclass

from dra_driver.models.inventory import Inventory
from dra_driver.models.prepared import PreparedClaim, PreparedDevice
from dra_driver.models.shapes import any_size_capacity, parse_name
from dra_driver.problems import ProblemError
from kubelet_plugin.reasons import ClaimReason


@dataclass(frozen=True)
class Conflict:
    """The plan can be tried again once any of `holders` has gone."""

    what: str
    holders: tuple[PreparedClaim, ...]

    def error(self) -> ProblemError:
        names = ", ".join(str(holder.ref) for holder in self.holders[:5])
        return ProblemError(
            ClaimReason.DEVICE_IN_USE,
            f"{self.what} by the claim{'s' * (len(self.holders) > 1)} {names}",
            "this pod starts by itself once those containers have ended",
        )


def find_conflict(
    plan: PreparedClaim, records: Iterable[PreparedClaim], inventory: Inventory
) -> Conflict | None:
    neighbours = [
        record
        for record in records
        if not plan.held_gpus.isdisjoint(record.held_gpus) and record.ref.uid != plan.ref.uid
    ]
    for wanted in _holding(plan):
        for record in neighbours:
            for held in _holding(record):
                if _clash(wanted, held):
                    name, held_name = wanted.allocation.device, held.allocation.device
                    how = "" if held_name == name else f", as {held_name},"
                    return Conflict(f"{name} is still held{how}", (record,))
        if conflict := _overcommitment(wanted, plan, neighbours, inventory):
            return conflict
    return None


def _holding(record: PreparedClaim) -> list[PreparedDevice]:
    return [device for device in record.devices if not device.allocation.admin_access]


def _clash(one: PreparedDevice, other: PreparedDevice) -> bool:
    if one.slot and other.slot:
        return one.gpu_uuid == other.gpu_uuid and one.slot.overlaps(other.slot)
    if one.uuid != other.uuid:
        # A whole GPU overlaps its MIG devices, which an operator may have made meanwhile.
        return one.uuid == other.gpu_uuid or other.uuid == one.gpu_uuid
    if one.shape is None or one.shape != other.shape:
        return True
    return one.shape.replicas is not None and one.allocation.device == other.allocation.device


def _overcommitment(
    wanted: PreparedDevice,
    plan: PreparedClaim,
    neighbours: list[PreparedClaim],
    inventory: Inventory,
) -> Conflict | None:
    """The scheduler forgets a force-deleted claim's share while its containers still run."""
    if wanted.shape is None or wanted.shape.replicas is not None:
        return None
    holders = tuple(r for r in neighbours if any(d.uuid == wanted.uuid for d in _holding(r)))
    shares = [
        device.share
        for record in (plan, *holders)
        for device in record.devices
        if device.share and device.uuid == wanted.uuid
    ]
    capacity = any_size_capacity(inventory.offers[parse_name(wanted.allocation.device)[0]])
    fits = (
        len(shares) <= capacity.clients
        and sum(share.compute for share in shares) <= capacity.compute
        and sum(share.memory_mib for share in shares) <= capacity.memory_mib
    )
    if fits or not holders:
        return None
    return Conflict(f"too much of {wanted.allocation.device} is still held", holders)
