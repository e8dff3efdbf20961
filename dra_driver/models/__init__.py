"""Frozen models of devices, GpuNodes, claims and their configs."""
