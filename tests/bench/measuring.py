"""Times, and what /proc says of a process."""

import math
import os
import re
import time
from pathlib import Path

WARM_UP = 20


def timed_ms(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return (time.perf_counter() - started) * 1000


def interleaved(samplers, rounds, warm_up=WARM_UP):
    """A list of samples for each sampler. They take turns, so that load hits them all alike."""
    samples = [[] for _ in samplers]
    for number in range(-warm_up, rounds):
        # Each comes first in its turn, as what ran just before may still be finishing.
        for offset in range(len(samplers)):
            index = (number + offset) % len(samplers)
            value = samplers[index]()
            if number >= 0:
                samples[index].append(value)
    return samples


def percentile(samples, percent):
    return sorted(samples)[math.ceil(len(samples) * percent / 100) - 1]


def resident_mib(pid, *, peak=False):
    field = "VmHWM" if peak else "VmRSS"
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def mapped_mib(pid, file_name):
    """How much of the resident memory is that file's."""
    pattern = rf"/{re.escape(file_name)}.*\n(?:.*\n)*?Rss:\s*(\d+)"
    return sum(map(int, re.findall(pattern, Path(f"/proc/{pid}/smaps").read_text()))) / 1024


def cpu_seconds(pid):
    """Of the process and all that it has started, living or not."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    own = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return own + sum(map(cpu_seconds, children(pid)))


def children(pid):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                found.append(int(stat.parent.name))
        except OSError:
            continue  # it has exited
    return found
