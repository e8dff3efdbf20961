"""What the controller can report."""

from dra_driver.problems import Reason


class ControllerReason(Reason):
    PLUGIN_NOT_READY = "PluginNotReady"
    PLUGIN_GONE = "PluginGone"
    SLICE_REJECTED = "SliceRejected"
