"""What a service holds, and whether that grows."""

import contextlib
import statistics
import time
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    memory_mib: float  # resident
    threads: int
    descriptors: int


# Pools of threads and of connections grow to the busiest moment, which may come late.
ALLOWED_GROWTH = Usage(memory_mib=3, threads=5, descriptors=4)


def at_rest(container):
    """With its children. The least of a few looks, as each may meet something that passes."""
    looks = []
    while len(looks) < 3:
        time.sleep(0.2)
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            looks.append(_look(container))
    return Usage(*map(min, zip(*looks, strict=True)))


def _look(container):
    folders = [Path(f"/proc/{pid}") for pid in container.processes()]
    lines = [line.split() for f in folders for line in (f / "status").read_text().splitlines()]
    return Usage(
        round(sum(int(line[1]) for line in lines if line[0] == "VmRSS:") / 1024, 1),
        sum(int(line[1]) for line in lines if line[0] == "Threads:"),
        sum(len(list((folder / "fd").iterdir())) for folder in folders),
    )


def peak(samples):
    return Usage(*map(max, zip(*samples, strict=True)))


def early_and_late(samples):
    """The medians of the first and of the last quarter, as idle connections come and go."""
    quarter = max(1, len(samples) // 4)
    parts = samples[:quarter], samples[-quarter:]
    return [Usage(*map(statistics.median, zip(*part, strict=True))) for part in parts]


def growth(samples):
    """In words, for each measure that is not flat."""
    rows = zip(Usage._fields, *early_and_late(samples), ALLOWED_GROWTH, strict=True)
    return [
        f"{name} grew from {early:g} to {late:g}"
        for name, early, late, allowed in rows
        if late - early > allowed
    ]
