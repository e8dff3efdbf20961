"""A GPU's compute mode, with NVML's numbers."""

from enum import IntEnum


class ComputeMode(IntEnum):
    DEFAULT = 0
    PROHIBITED = 2
    EXCLUSIVE_PROCESS = 3
