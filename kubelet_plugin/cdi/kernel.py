"""Device numbers, as the node's kernel reports them in /proc, /sys and /dev."""

import os
import re
import socket
import stat
from contextlib import suppress
from pathlib import Path, PurePosixPath

from dra_driver.driver_root import DriverRoot
from dra_driver.driver_root.root import RootReader
from kubelet_plugin.cdi.edits import DeviceNode

_MISC_MAJOR = 10
_TEGRA_NODE = re.compile(r"nvmap|nvhost-.*gpu|nvsciipc|host1x-fence")


def request_module(name: str) -> None:
    """Have the kernel run the node's own modprobe, and wait for it.

    Asked for a network interface that it lacks, the kernel tries a module of that name, if the
    caller has CAP_SYS_MODULE. This needs no shell, no chroot and no modprobe in our image.
    """
    with suppress(OSError):
        socket.if_nametoindex(name)


class Kernel:
    """Reads afresh on each call, since reloading a module can change its numbers."""

    def __init__(self, host_root: Path, alt_proc_devices: str | None) -> None:
        self._host_root = host_root
        self._alt_proc_devices = alt_proc_devices

    def majors(self) -> dict[str, int]:
        """Of the character devices, by driver name."""
        if self._alt_proc_devices:
            node = RootReader(DriverRoot(PurePosixPath("/"), self._host_root))
            text = node.read(self._alt_proc_devices).decode(errors="replace")
        else:
            text = self._read("proc/devices")
        return _numbers_by_name(text.partition("Block devices:")[0])

    def capability_minor(self, gpu_minor: int, instance: str) -> int | None:
        """`instance` is `gi1` or `gi1/ci0`."""
        table = self._read("proc/driver/nvidia-caps/mig-minors")
        match = re.search(rf"gpu{gpu_minor}/{instance}/access (\d+)", table) or re.search(
            r"DeviceFileMinor: (\d+)",
            self._read(f"proc/driver/nvidia/capabilities/gpu{gpu_minor}/mig/{instance}/access"),
        )
        return int(match[1]) if match else None

    def drm_nodes(self, pci_bus_id: str) -> list[DeviceNode]:
        folder = f"sys/bus/pci/devices/{pci_bus_id.lower()}/drm"
        return [
            DeviceNode(f"/dev/dri/{name}", int(numbers[1]), int(numbers[2]))
            for name in self._names(folder)
            if name.startswith(("card", "renderD"))
            and (numbers := re.match(r"(\d+):(\d+)", self._read(f"{folder}/{name}/dev")))
        ]

    def wsl_nodes(self) -> list[DeviceNode]:
        if node := self.existing_node("/dev/dxg"):
            return [node]
        minor = _numbers_by_name(self._read("proc/misc")).get("dxg")
        return [] if minor is None else [DeviceNode("/dev/dxg", _MISC_MAJOR, minor)]

    def tegra_nodes(self) -> list[DeviceNode]:
        """Those of a Jetson's integrated GPU."""
        names = [f"nvgpu/igpu0/{name}" for name in self._names("dev/nvgpu/igpu0")]
        names += filter(_TEGRA_NODE.fullmatch, self._names("dev"))
        if not any("gpu" in name for name in names):
            return []
        return [node for name in names if (node := self.existing_node(f"/dev/{name}"))]

    def existing_node(self, path: str) -> DeviceNode | None:
        return node_at(f"{self._host_root}{path}", path)

    def _read(self, path: str) -> str:
        try:
            with open(f"{self._host_root}/{path}", "rb") as file:
                return file.read().decode(errors="replace")
        except OSError:
            return ""

    def _names(self, path: str) -> list[str]:
        try:
            return sorted(os.listdir(f"{self._host_root}/{path}"))
        except OSError:
            return []


def node_at(local_path: str, path: str) -> DeviceNode | None:
    """A copy, at `path`, of the character device that this process sees at `local_path`."""
    try:
        status = os.lstat(local_path)
    except OSError:
        return None
    if not stat.S_ISCHR(status.st_mode):
        return None
    return DeviceNode(path, os.major(status.st_rdev), os.minor(status.st_rdev))


def _numbers_by_name(table: str) -> dict[str, int]:
    return {name: int(number) for number, name in re.findall(r"(?m)^ *(\d+) (\S+)$", table)}
