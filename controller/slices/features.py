"""The fields of a slice that a cluster may lack, and silently drop."""

from enum import Enum


class Feature(Enum):
    """A value is the Kubernetes feature gate."""

    TAINTS = "DRADeviceTaints"
    CONSUMABLE_CAPACITY = "DRAConsumableCapacity"
    COUNTERS = "DRAPartitionableDevices"


DEVICE_FIELDS = {
    Feature.TAINTS: "taints",
    Feature.CONSUMABLE_CAPACITY: "allowMultipleAllocations",
    Feature.COUNTERS: "consumesCounters",
}
