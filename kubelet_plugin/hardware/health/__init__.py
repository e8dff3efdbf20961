"""Which devices are faulty, and when they come back. Pure: every function is given the time."""

from kubelet_plugin.hardware.health.policy import HealthPolicy

__all__ = ["HealthPolicy"]
