"""The limits in force on each device of a prepared claim."""

from typing import get_args

from dra_driver.kube.client import Json
from dra_driver.models.config import Interval
from dra_driver.models.prepared import Limits, PreparedClaim, PreparedDevice


def limits_of(record: PreparedClaim, device: PreparedDevice) -> Limits:
    if device.share:
        return device.share.limits
    return next((it.limits for it in record.daemons if it.id == device.daemon_id), Limits())


def describe_limits(record: PreparedClaim, device: PreparedDevice) -> Json | None:
    """None for a device that is simply given out whole, or that another driver set up."""
    if record.adopted:
        return None
    if daemon := next((it for it in record.daemons if it.id == device.daemon_id), None):
        limits = limits_of(record, device)
        memory_mib = limits.memory_mib.get(device.uuid)
        return {
            "strategy": "MPS",
            "activeThreadPercentage": limits.thread_percentage or 100,
            **({"pinnedDeviceMemoryLimit": f"{memory_mib}Mi"} if memory_mib else {}),
            "shmSize": f"{daemon.shm_mib}Mi",
        }
    setting = next((it for it in record.settings if it.uuid == device.uuid), None)
    if device.allocation.admin_access or not (setting or device.share):
        return None
    interval = get_args(Interval)[setting.time_slice if setting else 0]
    return {"strategy": "TimeSlicing", "interval": interval}
