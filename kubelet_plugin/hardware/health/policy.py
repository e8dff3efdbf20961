"""What counts as a fault, and how long a device stays out."""

from dataclasses import dataclass

# Those for which NVIDIA's XID catalogue prescribes a reset of the GPU or a restart of the machine,
# and 74, which may need one on GPUs whose drivers are too old to say. Most others are an
# application's fault or informational. Blackwell's NVLink errors (144 to 150) depend on details
# that NVML does not pass on, so they are left to the recovery action that its drivers report.
FATAL_XIDS = {
    46: "the GPU stopped processing",
    48: "double-bit ECC error",
    62: "an internal micro-controller halted",
    64: "faulty memory could not be retired",
    74: "NVLink error",
    79: "the GPU fell off the bus",
    95: "uncontained memory error",
    109: "context switch timeout",
    110: "security fault",
    119: "the GPU's firmware does not answer",
    120: "error in the GPU's firmware",
    136: "link training failed",
    140: "unrecovered ECC error",
    143: "the GPU failed to initialize",
    151: "key rotation error",
    155: "NVLink error raised by software",
    156: "a resource was retired",
    158: "fatal timeout",
}
# After these, the GPU's count of uncorrectable errors shows whether it has been reset.
MEMORY_XIDS = frozenset({48, 64, 95, 140})

_MOST_DOUBLINGS = 6


@dataclass(frozen=True)
class HealthPolicy:
    enabled: bool = True
    ignored_xids: frozenset[int] = frozenset()
    fatal_xids: frozenset[int] = frozenset()
    hold_down_seconds: float = 60.0

    def is_fatal(self, xid: int) -> bool:
        return xid not in self.ignored_xids and (xid in FATAL_XIDS or xid in self.fatal_xids)

    def hold_down_after(self, strikes: int) -> float:
        return self.hold_down_seconds * (1 << min(strikes - 1, _MOST_DOUBLINGS))

    @property
    def probation_seconds(self) -> float:
        """How long a device must serve without a fault for its strikes to be forgotten."""
        return self.hold_down_after(_MOST_DOUBLINGS + 1)
