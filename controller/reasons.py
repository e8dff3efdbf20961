"""What the controller can report."""

from dra_driver.problems import Reason


class ControllerReason(Reason):
    PLUGIN_NOT_READY = "PluginNotReady"
    PLUGIN_GONE = "PluginGone"
    SLICE_REJECTED = "SliceRejected"
    POLICIES_INVALID = "SharingPoliciesInvalid"
    UNKNOWN_CONFIG = "UnknownSharingConfig"
    NEAR_MISS = "PolicyMissesProduct"
    CANNOT_SHARE = "CannotShare"
    NO_CONSUMABLE_CAPACITY = "NoConsumableCapacity"
    NO_PARTITIONABLE_DEVICES = "NoPartitionableDevices"
    SHAPE_CHANGING = "ShapeChanging"
