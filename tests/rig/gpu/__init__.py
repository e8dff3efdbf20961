"""The simulated GPU: a libnvidia-ml.so.1 that the real pynvml loads, and a folder of state.

The library finds the folder in SIMULATED_GPU_DIR, or else at /run/simulated-gpu. A process that
has neither that variable nor CAP_SYS_ADMIN sees only the devices whose nodes are in its /dev.
"""

from tests.rig.gpu.build import build_library, build_smi
from tests.rig.gpu.mig import HardwareRefusal
from tests.rig.gpu.node import NvmlCode, SimulatedGpus
from tests.rig.gpu.presets import GpuSpec, a100, gb10, h100, l4, p4, t4

__all__ = [
    "GpuSpec",
    "HardwareRefusal",
    "NvmlCode",
    "SimulatedGpus",
    "a100",
    "build_library",
    "build_smi",
    "gb10",
    "h100",
    "l4",
    "p4",
    "t4",
]
