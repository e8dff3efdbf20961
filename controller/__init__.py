"""Turns GpuNodes into ResourceSlices."""
