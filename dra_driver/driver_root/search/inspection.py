"""One search of one driver root."""

import os
import posixpath
from collections.abc import Iterable

from dra_driver.driver_root import catalog
from dra_driver.driver_root.elf import Elf
from dra_driver.driver_root.files import DriverFile, DriverFiles
from dra_driver.driver_root.root import DriverRoot, RootReader
from dra_driver.driver_root.search import extras
from dra_driver.driver_root.search.libraries import Binary, BinaryChecker, find_libraries
from dra_driver.driver_root.search.loader import library_folders


def inspect_driver_root(
    root: DriverRoot, *, machine: str | None = None, node: RootReader | None = None
) -> DriverFiles:
    """Find whatever there is of the driver. What is missing is no error here.

    `machine` is as uname spells it, by default this one. `node` reads the node's own root, where
    firmware and sockets lie when the driver root is only a prefix, such as /usr/local.
    """
    machine = machine or os.uname().machine
    reader = RootReader(root)
    readers = [reader, node] if node and root.host_path.name else [reader]
    checker = BinaryChecker(reader, machine)

    folders = library_folders(reader, machine) + reader.folders(extras.wsl_driver_folders(reader))
    version, libraries = find_libraries(checker, folders)
    home = next((library.folder for library in libraries.values()), "lib")
    program_folders = _program_folders(reader, home)
    programs = _find_programs(checker, program_folders)

    library_files = _files(reader, libraries.values())
    data = extras.find_data(reader, home, machine) if libraries else ()
    sees_the_node = not readers[-1].root.host_path.name
    return DriverFiles(
        root=root,
        machine=machine,
        version=version,
        libraries=library_files,
        programs=_files(reader, programs),
        firmware=extras.find_firmware(readers, version),
        data=data,
        xorg_modules=tuple(extras.find_xorg_modules(checker, home, version)),
        sockets=extras.find_sockets(readers),
        pinned_libraries=extras.find_pinned_libraries(reader, data, library_files),
        runtime_folders=(
            extras.find_runtime_folders(readers[-1], [*libraries.values(), *programs])
            if sees_the_node
            else ()
        ),
        library_folders=tuple(root.host_path / folder for folder in folders),
        program_folders=tuple(root.host_path / folder for folder in program_folders),
        rejected=tuple(checker.rejected),
        # Last, as each search above adds to them.
        stamps=tuple(stamp for each in readers for stamp in each.stamps()),
    )


def _program_folders(reader: RootReader, home: str) -> list[str]:
    # Programs under the libraries' own prefix are the likeliest to be of their version.
    paths = [posixpath.join(posixpath.dirname(home), "bin"), *catalog.PROGRAM_FOLDERS, home]
    folders = reader.folders(paths)
    # A packager may link nvidia-smi alone into a usual folder, and leave the rest beside it.
    links = (reader.find(posixpath.join(folder, "nvidia-smi")) for folder in folders)
    return reader.folders(folders + [posixpath.dirname(path) for path in links if path])


def _find_programs(checker: BinaryChecker, folders: list[str]) -> list[Binary]:
    reader = checker.reader
    programs = []
    for name in catalog.PROGRAMS:
        paths = [posixpath.join(folder, name) for folder in folders if name in reader.names(folder)]
        # A wrapper script is the last resort, as an image may lack its interpreter.
        program = next(filter(None, (checker.accept(path, name) for path in paths)), None)
        if program := program or _first_script(reader, paths, name):
            programs.append(program)
    return programs


def _first_script(reader: RootReader, paths: list[str], name: str) -> Binary | None:
    for path in paths:
        if (resolved := reader.find(path)) and reader.read(resolved, 2) == b"#!":
            return Binary(name, resolved, Elf(machine=None))
    return None


def _files(reader: RootReader, binaries: Iterable[Binary]) -> tuple[DriverFile, ...]:
    ordered = sorted(binaries, key=lambda binary: binary.name)
    return tuple(DriverFile.at(reader, binary.path, binary.name) for binary in ordered)
