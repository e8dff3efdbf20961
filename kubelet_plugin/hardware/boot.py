"""The kernel's name for this boot, by which a reboot is noticed."""

from pathlib import Path


def read_boot_id(host_root: Path) -> str:
    path = "proc/sys/kernel/random/boot_id"
    try:
        return (host_root / path).read_text().strip()
    except OSError:
        return Path("/", path).read_text().strip()
