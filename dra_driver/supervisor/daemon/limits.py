"""A daemon's default limits: setting them, and proving that they were taken."""

from dataclasses import dataclass

from dra_driver.problems import ProblemError
from dra_driver.supervisor.daemon.control import Control
from dra_driver.supervisor.reasons import MpsReason


@dataclass(frozen=True)
class Limits:
    thread_percentage: int = 100
    memory_mib: tuple[int | None, ...] = ()  # one for each of the daemon's devices, in order

    @property
    def restrict_anything(self) -> bool:
        return self.thread_percentage < 100 or any(self.memory_mib)

    def commands(self) -> list[str]:
        """They also clear what a tenant has set: to the daemon, 0M is no limit."""
        return [
            f"set_default_active_thread_percentage {self.thread_percentage}",
            *(
                f"set_default_device_pinned_mem_limit {index} {mib or 0}M"
                for index, mib in enumerate(self.memory_mib)
            ),
        ]

    def commands_for_server(self, server: int) -> list[str]:
        """These reach only the clients that the server admits from now on."""
        return [
            f"set_active_thread_percentage {server} {self.thread_percentage}",
            *(
                f"set_device_pinned_mem_limit {server} {index} {mib}M"
                for index, mib in enumerate(self.memory_mib)
                if mib
            ),
        ]


def apply_limits(limits: Limits, control: Control) -> None:
    control.send(*limits.commands())
    if difference := find_difference(limits, control):
        raise ProblemError(
            MpsReason.LIMIT_NOT_APPLIED,
            f"the MPS control daemon did not take a limit: {difference}",
            "take that limit out of the claim's mpsConfig, or upgrade the NVIDIA driver",
        )


def find_difference(limits: Limits, control: Control) -> str | None:
    percentage = control.thread_percentage()
    if percentage != limits.thread_percentage:
        return f"the thread percentage reads {percentage}, not {limits.thread_percentage}"
    for index, wanted in enumerate(limits.memory_mib):
        read = control.memory_limit_mib(index)
        if not reads_back_as(wanted, read):
            return f"the memory limit of device {index} reads {_size(read)}, not {_size(wanted)}"
    return None


def reads_back_as(wanted_mib: int | None, read_mib: int | None) -> bool:
    if not wanted_mib or not read_mib:
        return not wanted_mib and not read_mib
    return read_mib in (wanted_mib, wanted_mib // 1024 * 1024)


def _size(mib: int | None) -> str:
    return f"{mib}M" if mib else "none"
