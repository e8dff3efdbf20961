"""What a cluster may lack. It drops the fields of a feature that is off without an error."""

from enum import Enum


class Feature(Enum):
    """A value is the Kubernetes feature gate, or else the version, that brings it."""

    TAINTS = "DRADeviceTaints"
    CONSUMABLE_CAPACITY = "DRAConsumableCapacity"
    COUNTERS = "DRAPartitionableDevices"
    ROOM_CHECK_FIXED = "1.35"  # see placeholder.py


DEVICE_FIELDS = {
    Feature.TAINTS: "taints",
    Feature.CONSUMABLE_CAPACITY: "allowMultipleAllocations",
    Feature.COUNTERS: "consumesCounters",
}
