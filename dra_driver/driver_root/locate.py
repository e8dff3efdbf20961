"""Choosing a node's driver root, and explaining why there is none."""

import stat
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from dra_driver.driver_root import catalog
from dra_driver.driver_root.files import DriverFiles
from dra_driver.driver_root.reasons import DriverRootReason
from dra_driver.driver_root.root import DriverRoot, RootReader
from dra_driver.driver_root.search.inspection import inspect_driver_root
from dra_driver.problems import ProblemError

_TOP = PurePosixPath("/")
_INSTALL = (
    "install NVIDIA's driver on the node, or wait for its installer; if it lies elsewhere, set "
    "the Helm value nvidiaDriverRoot to that folder"
)


@dataclass(frozen=True)
class DriverLocation:
    host_root: Path  # where this process sees the node's /
    configured: PurePosixPath | None = None  # the driver root on the node; None: find it
    seen_at: Path | None = None  # where this process sees that root, if not under host_root


def inspect_location(location: DriverLocation, *, machine: str | None = None) -> list[DriverFiles]:
    """What there is of a driver in the root that is set, or else in each known root that exists."""
    if location.configured is not None:
        root = _TOP / location.configured
        inspected = [_inspect(location.host_root, root, machine, location.seen_at)]
    else:
        # With no root set, a view of the root can only be a view of the node.
        node = location.seen_at or location.host_root
        inspected = [_inspect(node, PurePosixPath(root), machine) for root in catalog.ROOTS]
    return [files for files in inspected if files]


def locate_driver(location: DriverLocation, *, machine: str | None = None) -> DriverFiles:
    """The files of a root that has NVML, or else a ProblemError."""
    if location.configured is None:
        return _detect(location.seen_at or location.host_root, machine)
    configured = _TOP / location.configured
    cause = f"{catalog.NVML} is not in the driver root {configured} (there is no such folder)"
    for files in inspect_location(location, machine=machine):
        if files.find(catalog.NVML):
            return files
        cause = files.describe_missing(catalog.NVML)
    try:
        found = _detect(location.host_root, machine).root.host_path
    except ProblemError:
        raise ProblemError(DriverRootReason.DRIVER_NOT_FOUND, cause, _INSTALL) from None
    if found == configured:
        raise ProblemError(
            DriverRootReason.WRONG_DRIVER_ROOT,
            f"{cause} as seen at {location.seen_at}, but the node has a driver there",
            "unset DRIVER_ROOT_CTR_PATH, or mount the driver root at that path",
        )
    raise ProblemError(
        DriverRootReason.WRONG_DRIVER_ROOT,
        f"{cause}, but there is a driver in {found}",
        f"set the Helm value nvidiaDriverRoot to {found}, or unset it so that each node's is found",
    )


def _detect(host_root: Path, machine: str | None) -> DriverFiles:
    existing = inspect_location(DriverLocation(host_root), machine=machine)
    if drivers := [files for files in existing if files.find(catalog.NVML)]:
        if len(drivers) == 1:
            return drivers[0]
        # Libraries work only with the kernel module of their own version, so the choice among
        # several drivers holds only while that module stays.
        node = RootReader(DriverRoot(_TOP, host_root))
        loaded = node.read("/sys/module/nvidia/version", 256).decode(errors="replace").strip()
        chosen = next((files for files in drivers if files.version == loaded), drivers[0])
        return replace(chosen, stamps=chosen.stamps + node.stamps())
    notes = [f"looked under {', '.join(catalog.ROOTS)}"]
    for files in existing:
        if files.root.host_path != _TOP:
            notes.append(f"{files.root.host_path} exists, but does not hold it yet")
        notes += [why for name, why in files.rejected if name == catalog.NVML]
    raise ProblemError(
        DriverRootReason.DRIVER_NOT_FOUND,
        f"{catalog.NVML} is in no known driver root ({'; '.join(notes)})",
        _INSTALL,
    )


def _inspect(
    host_root: Path, root: PurePosixPath, machine: str | None, seen_at: Path | None = None
) -> DriverFiles | None:
    node = RootReader(DriverRoot(_TOP, host_root))
    if seen_at is None:
        # The way to the root may itself have absolute links, as /var/run is.
        resolved = node.find(str(root), stat.S_IFDIR)
        if resolved is None:
            return None
        seen_at = host_root / resolved
    return inspect_driver_root(DriverRoot(root, seen_at), machine=machine, node=node)
