"""Where a GPU sits in the machine, from sysfs."""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath


def pci_place(host_root: Path, bus_id: str | None) -> dict[str, str | int]:
    """Those of Gpu's fields `pcie_root` and `numa_node` that the kernel knows."""
    place: dict[str, str | int] = {}
    if bus_id is None:
        return place
    device = host_root / "sys/bus/pci/devices" / bus_id
    with suppress(OSError, ValueError, IndexError):
        parts = PurePosixPath(os.readlink(device)).parts
        if (root := parts[parts.index("devices") + 1]).startswith("pci"):
            place["pcie_root"] = root
    with suppress(OSError, ValueError):
        if (numa_node := int((device / "numa_node").read_text())) >= 0:
            place["numa_node"] = numa_node
    return place
