"""Picking one driver's libraries out of folders that also hold a libc, and older drivers."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from dra_driver.driver_root import catalog
from dra_driver.driver_root.elf import Elf, read_elf
from dra_driver.driver_root.root import RootReader

_FILE_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)


@dataclass(frozen=True)
class Binary:
    """A library or program. Its path is resolved, and relative to the root."""

    name: str
    path: str
    elf: Elf

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.path)


class BinaryChecker:
    """Accepts the files that this machine could load, and notes why it refuses the others."""

    def __init__(self, reader: RootReader, machine: str) -> None:
        self.reader = reader
        self.rejected: dict[tuple[str, str], None] = {}
        self._machine = machine

    def accept(self, path: str, wanted: str) -> Binary | None:
        resolved = self.reader.find(path)
        if resolved is None:
            self.reject(wanted, path, "leads to no file inside the root")
            return None
        elf = read_elf(self.reader.local(resolved))
        if elf is None:
            self.reader.watch(resolved)  # an installer may still be writing it
            self.reject(wanted, path, "is unreadable, incomplete or not an ELF file")
            return None
        if elf.machine != self._machine:
            self.reject(wanted, path, f"is not built for 64-bit {self._machine}")
            return None
        return Binary(wanted, resolved, elf)

    def reject(self, wanted: str, path: str, why: str) -> None:
        self.rejected[wanted, f"{self.reader.root.host_path / path} {why}"] = None


def version_of(path: str) -> str | None:
    match = catalog.DRIVER_VERSION.search(posixpath.basename(path))
    return match[1] if match else None


def find_by_soname(checker: BinaryChecker, folders: list[str], soname: str) -> Binary | None:
    """The file that the loader would take, or else the one that ldconfig would link for it."""
    stem = soname.removesuffix("1")
    paths = [
        posixpath.join(folder, name)
        for folder in folders
        for name in checker.reader.names(folder)
        if name.startswith(stem)
    ]
    # The sorts are stable: the links stay in the loader's order, ahead of the newest version.
    paths.sort(
        key=lambda path: [*map(int, re.findall(r"\d+", version_of(path) or ""))], reverse=True
    )
    paths.sort(key=lambda path: posixpath.basename(path) != soname)
    return next(filter(None, (checker.accept(path, soname) for path in paths)), None)


def find_libraries(
    checker: BinaryChecker, folders: list[str]
) -> tuple[str | None, dict[str, Binary]]:
    """The driver's version, and its libraries by SONAME. NVML decides which driver that is."""
    nvml = find_by_soname(checker, folders, catalog.NVML)
    cuda = find_by_soname(checker, folders, catalog.CUDA)
    anchor = nvml or cuda
    if anchor is None:
        return None, {}
    version = version_of(anchor.path)
    libraries = {anchor.name: anchor}
    homes = [library.folder for library in (nvml, cuda) if library]
    vdpau = [posixpath.join(home, "vdpau") for home in homes]
    # With no version to tell them by, only the files beside NVML and libcuda are the driver's,
    # and WSL2's libdxcore.
    others = folders if version else [catalog.WSL_LIBRARIES]
    for library in _members(checker, checker.reader.folders(homes + vdpau + others), version):
        libraries.setdefault(library.name, library)
    if cuda and version_of(cuda.path) in (version, None):
        libraries.setdefault(cuda.name, cuda)
    elif cuda:
        checker.reject(cuda.name, cuda.path, f"does not belong to driver {version}")
    for name in libraries.keys() & {catalog.NVML, catalog.CUDA}:
        checker.reader.watch(libraries[name].path)
    return version, libraries


def _members(checker: BinaryChecker, folders: list[str], version: str | None) -> Iterator[Binary]:
    for folder in folders:
        names = [name for name in checker.reader.names(folder) if _belongs(name, folder, version)]
        # The shortest name is the link that says which of several versions is in use.
        for name in sorted(names, key=len):
            library = checker.accept(posixpath.join(folder, name), name)
            if library is None or (version and version_of(library.path) not in (version, None)):
                continue
            soname = library.elf.soname or name
            # A SONAME becomes part of a path in the container.
            if _FILE_NAME.fullmatch(soname):
                yield Binary(soname, library.path, library.elf)


def _belongs(name: str, folder: str, version: str | None) -> bool:
    if version:
        if name.endswith(f".so.{version}"):
            return not name.startswith("libglxserver")  # a module of the X server
        return bool(catalog.SEPARATELY_VERSIONED_LIBRARY.match(name))
    return bool(
        catalog.NVIDIA_LIBRARY.match(name)
        or (
            catalog.DEDICATED_FOLDER_LIBRARY.match(name) and catalog.DEDICATED_FOLDER.search(folder)
        )
    )
