"""Which recorded claims stand in the way of a plan."""

from collections.abc import Iterable
from dataclasses import dataclass

from dra_driver.models.prepared import PreparedClaim, PreparedDevice
from dra_driver.problems import ProblemError
from kubelet_plugin.reasons import ClaimReason


@dataclass(frozen=True)
class Conflict:
    device_name: str
    holder: PreparedClaim

    def error(self) -> ProblemError:
        return ProblemError(
            ClaimReason.DEVICE_IN_USE,
            f"{self.device_name} is still held by the claim {self.holder.ref}",
            "this pod starts by itself once that claim's containers have ended",
        )


def find_conflict(plan: PreparedClaim, records: Iterable[PreparedClaim]) -> Conflict | None:
    for record in records:
        if record.ref.uid == plan.ref.uid or plan.held_gpus.isdisjoint(record.held_gpus):
            continue
        for wanted in plan.devices:
            if any(_clash(wanted, held) for held in record.devices):
                return Conflict(wanted.allocation.device, record)
    return None


def _clash(one: PreparedDevice, other: PreparedDevice) -> bool:
    if one.allocation.admin_access or other.allocation.admin_access:
        return False
    # A whole GPU overlaps its MIG devices, which an operator may have made meanwhile.
    return one.uuid in (other.uuid, other.gpu_uuid) or other.uuid == one.gpu_uuid
