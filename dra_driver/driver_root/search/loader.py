"""The folders in which a root's own dynamic loader would look for NVIDIA's libraries."""

import os
import posixpath
import struct
from collections.abc import Iterator
from fnmatch import fnmatchcase

from dra_driver.driver_root import catalog
from dra_driver.driver_root.root import RootReader

_OLD_MAGIC, _NEW_MAGIC = b"ld.so-1.7.0", b"glibc-ld.so.cache1.1"
# Each header gives the number of entries, and each entry the offset of a library's path.
_OLD_HEADER, _OLD_ENTRY = struct.Struct("<12xI"), struct.Struct("<8xI")
_NEW_HEADER, _NEW_ENTRY = struct.Struct("<20xI24x"), struct.Struct("<8xI12x")
_DEEPEST_INCLUDE = 16


def library_folders(reader: RootReader, machine: str) -> list[str]:
    """Existing folders, resolved: from the cache, from ld.so.conf, the defaults, the known ones."""
    paths: list[str] = []
    for etc in catalog.LOADER_SETTINGS_FOLDERS:
        for path in cached_paths(reader.read(f"{etc}/ld.so.cache")):
            folder, _, name = path.rpartition("/")
            if catalog.NVIDIA_LIBRARY.match(name):
                paths.append(folder)
    # The cache is stale until ldconfig has run, and some nodes have none.
    for etc in catalog.LOADER_SETTINGS_FOLDERS:
        paths += _configured_folders(reader, f"{etc}/ld.so.conf", set(), 0)
    paths += [folder.format(machine=machine) for folder in catalog.LIBRARY_FOLDERS]
    if reader.root.host_path.name:
        paths.append("")  # the root may be the library folder itself
    # The CUDA toolkit's stubs have the driver's names, and serve only for linking.
    return [folder for folder in reader.folders(paths) if posixpath.basename(folder) != "stubs"]


def cached_paths(cache: bytes) -> list[str]:
    """The paths in an ld.so.cache of either format, as far as it can be read.

    Before glibc 2.32 a cache has the old table and then the new one, with the same libraries.
    """
    is_old = cache.startswith(_OLD_MAGIC)
    header, entry = (_OLD_HEADER, _OLD_ENTRY) if is_old else (_NEW_HEADER, _NEW_ENTRY)
    if len(cache) < header.size or not (is_old or cache.startswith(_NEW_MAGIC)):
        return []
    table_end = header.size + header.unpack_from(cache)[0] * entry.size
    if table_end > len(cache):
        return []
    strings = table_end if is_old else 0
    paths = []
    for (offset,) in entry.iter_unpack(cache[header.size : table_end]):
        start = strings + offset
        end = cache.find(b"\0", start, start + 4096)
        if end > 0 and cache.startswith(b"/", start):
            paths.append(os.fsdecode(cache[start:end]))
    return paths


def _configured_folders(reader: RootReader, path: str, seen: set[str], depth: int) -> Iterator[str]:
    resolved = reader.find(path)
    if resolved is None or resolved in seen or depth > _DEEPEST_INCLUDE:
        return
    seen.add(resolved)
    for line in os.fsdecode(reader.read(resolved)).splitlines():
        line = line.partition("#")[0].strip()
        if line.startswith("/"):
            yield line.partition("=")[0].rstrip()  # once, `=libc6` could follow a folder
        elif line.split()[:1] == ["include"]:
            for pattern in line.split()[1:]:
                for included in _glob(reader, posixpath.join(posixpath.dirname(path), pattern)):
                    yield from _configured_folders(reader, included, seen, depth + 1)


def _glob(reader: RootReader, pattern: str) -> list[str]:
    first, *parts = pattern.split("/")
    paths = [first]
    for part in parts:
        if set(part).isdisjoint("*?["):
            paths = [f"{path}/{part}" for path in paths]
        else:
            paths = [
                f"{path}/{name}"
                for path in paths
                for name in reader.names(path)
                if fnmatchcase(name, part) and not name.startswith(".")
            ]
    return paths
