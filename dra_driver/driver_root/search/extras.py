"""The driver's files other than its libraries and programs."""

import posixpath
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from dra_driver.driver_root import catalog
from dra_driver.driver_root.files import DriverFile
from dra_driver.driver_root.root import RootReader
from dra_driver.driver_root.search.libraries import Binary, BinaryChecker, version_of

_ABSOLUTE_LIBRARY = re.compile(r'(?:^|")((?:/\w[\w.+-]*)+\.so[\d.]*)(?:"|$)', re.MULTILINE)


def find_firmware(readers: list[RootReader], version: str | None) -> tuple[DriverFile, ...]:
    if version is None:
        return ()
    for reader in readers:
        for folder in catalog.FIRMWARE_FOLDERS:
            names = [
                f"nvidia/{version}/{name}"
                for name in reader.names(f"{folder}/nvidia/{version}")
                if name.startswith("gsp")
            ]
            if found := _find_each(reader, [folder], names):
                return found
    return ()


def find_sockets(readers: list[RootReader]) -> tuple[DriverFile, ...]:
    found: dict[str, DriverFile] = {}
    for reader in readers:
        for file in _find_each(reader, ["/run", "/var/run"], catalog.SOCKETS, stat.S_IFSOCK):
            found.setdefault(file.name, file)
    return tuple(found.values())


def find_data(reader: RootReader, home: str, machine: str) -> tuple[DriverFile, ...]:
    """`home` is NVML's folder. GKE and NixOS keep the data beside it."""
    prefix = posixpath.dirname(home)
    beside = [posixpath.join(prefix, "share"), posixpath.join(prefix, "etc"), prefix]
    names = [name.format(machine=machine) for name in catalog.DATA_FILES]
    found = _find_each(reader, reader.folders([*catalog.DATA_FOLDERS, *beside]), names)
    # Debian keeps OptiX's data with the libraries.
    optix = _find_each(reader, [home], ["nvoptix.bin"])
    renamed = tuple(replace(file, name=f"nvidia/{file.name}") for file in optix)
    return tuple({file.name: file for file in renamed + found}.values())


def find_pinned_libraries(
    reader: RootReader, data: Iterable[DriverFile], libraries: Iterable[DriverFile]
) -> tuple[DriverFile, ...]:
    """Some packagers write a library's whole path into the Vulkan, EGL or OpenCL vendor file."""
    by_name = {name: file for file in libraries for name in (file.name, file.host_path.name)}
    pinned = {}
    for file in data:
        if file.name.endswith((".json", ".icd")):
            text = reader.read(str(file.host_path), 1 << 16).decode(errors="replace")
            for path in _ABSOLUTE_LIBRARY.findall(text):
                name = posixpath.basename(path)
                if library := by_name.get(name) or by_name.get(f"{name}.0"):
                    pinned[path] = replace(library, name=path)
    return tuple(pinned.values())


def find_xorg_modules(
    checker: BinaryChecker, home: str, version: str | None
) -> Iterator[DriverFile]:
    reader = checker.reader
    for module, subfolders in catalog.XORG_MODULES.items():
        name = posixpath.basename(module)
        paths = (
            posixpath.join(folder, candidate)
            for folder in reader.folders(
                [posixpath.join(base, sub) for base in (home, "/usr/lib") for sub in subfolders]
            )
            for candidate in (f"{name}.{version}", name)
            if candidate in reader.names(folder)
        )
        for path in paths:
            binary = checker.accept(path, name)
            if binary and version_of(binary.path) in (version, None):
                yield DriverFile.at(reader, binary.path, module)
                break


def wsl_driver_folders(reader: RootReader) -> list[str]:
    """NVIDIA's folders in Windows's driver store, which holds every vendor's."""
    store = catalog.WSL_DRIVER_STORE
    folders = [f"{store}/{name}" for name in reader.names(store) if name.startswith("nv")]
    return [folder for folder in folders if reader.find(f"{folder}/libcuda.so.1.1")]


def find_runtime_folders(node: RootReader, binaries: Iterable[Binary]) -> tuple[PurePosixPath, ...]:
    """`node` reads the node's own root.

    NixOS patches store paths into each file. WSL2's libraries are shims, which ask Windows for
    the path of the real ones.
    """
    paths = [
        path for binary in binaries for path in (binary.elf.interpreter or "", *binary.elf.run_path)
    ]
    stores = {match[0] for path in paths if (match := catalog.PACKAGE_STORE.match(path))}
    folders = [folder for folder in sorted(stores) if node.find(folder, stat.S_IFDIR)]
    return tuple(map(PurePosixPath, folders + wsl_driver_folders(node)))


def _find_each(
    reader: RootReader, folders: list[str], names: Iterable[str], file_type: int = stat.S_IFREG
) -> tuple[DriverFile, ...]:
    files = []
    for name in names:
        paths = (reader.find(posixpath.join(folder, name), file_type) for folder in folders)
        if path := next(filter(None, paths), None):
            reader.watch(path)
            files.append(DriverFile.at(reader, path, name))
    return tuple(files)
