"""Device nodes for the servers. A pod has only those that the host's /dev had when it started.

A server that runs as root makes the rest by itself, but one that runs as another UID cannot.
"""

import os
import stat
from collections.abc import Mapping

from dra_driver.supervisor import log


def make_missing_nodes(numbers_by_path: Mapping[str, int]) -> None:
    """The daemon itself needs none of them, so a failure is only logged."""
    for path, numbers in numbers_by_path.items():
        try:
            if not os.path.lexists(path):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.mknod(path, stat.S_IFCHR, numbers)
                os.chmod(path, 0o666)
            elif os.stat(path).st_rdev != numbers:
                log.warning(f"{path} is not the device that the kernel names, so may be stale")
        except OSError as error:
            log.warning(f"Cannot make {path}, which MPS servers need: {error}")
