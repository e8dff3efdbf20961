"""Which claims are in use by a container, whatever the API server remembers.

A force-deleted pod runs on for a while. So each claim's CDI spec mounts a marker, which shows in
the mount table of its containers, and which they can neither forge nor remove unprivileged.
"""

import os
import re
from pathlib import Path

_MARKER_PREFIX = "/dev/gpu-dra/claim-"
# Field 5 of a line of mountinfo is the mount point.
_MARKER = re.compile(rf"^(?:\S+ ){{4}}{_MARKER_PREFIX}([a-z0-9-]+) ".encode(), re.MULTILINE)


def marker_path(uid: str) -> str:
    return _MARKER_PREFIX + uid


def claims_in_use(proc: Path = Path("/proc")) -> set[str]:
    """The claims' UIDs. Needs the host's PID namespace."""
    uids: set[str] = set()
    seen: set[str] = set()
    for pid in filter(str.isdecimal, os.listdir(proc)):
        try:
            namespace = os.readlink(proc / pid / "ns/mnt")
            if namespace not in seen:
                uids.update(_marked(proc / pid))
                seen.add(namespace)
        except OSError:
            continue  # it has exited
    return uids


def claims_of_process(pid: int, proc: Path = Path("/proc")) -> set[str]:
    try:
        return _marked(proc / str(pid))
    except OSError:
        return set()  # it has exited


def _marked(process: Path) -> set[str]:
    return set(map(bytes.decode, _MARKER.findall((process / "mountinfo").read_bytes())))
