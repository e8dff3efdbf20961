"""Laying a fixture's files on disk."""

import os
import platform
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from tests.rig.fetch.nvidia import driver_files
from tests.rig.roots.blueprint import Blueprint, Link, Special
from tests.rig.roots.layouts import LAYOUTS

ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
DRIVER_FILE_PREFIXES = ("libcuda", "libnv", "nvidia", "gsp_")


def install_driver(name, node_root, *, arch=None, version=None, mps=True, image_release=None):
    """Lay the files under `node_root`, the node's `/`. An older driver's files stay beside them.

    Many are hard links into the cache: replace them, and never write to them. A glibc in the
    fixture is of another release than `image_release` (a code name, by default this machine's).
    Device nodes are left out where this process may not make them.
    """
    entries = _entries(name, arch, version, mps, image_release)
    # NVML comes last, so that a plugin that is waiting for it finds a whole driver.
    for path in sorted(entries, key=lambda path: ("libnvidia-ml" in path, path.endswith(".so.1"))):
        _place(Path(f"{node_root}{path}"), entries[path])


def remove_driver(name, node_root, *, arch=None, version=None):
    """Delete NVIDIA's files of one version, and leave the rest of the node."""
    entries = _entries(name, arch, version, True, None)
    for path in sorted(entries, key=lambda path: "libnvidia-ml" not in path):
        file = Path(f"{node_root}{path}")
        is_drivers = file.name.startswith(DRIVER_FILE_PREFIXES) or "_nvidia" in file.name
        if is_drivers and not isinstance(entries[path], Special):
            file.unlink(missing_ok=True)


def _entries(name, arch, version, mps, image_release):
    arch = ARCHITECTURES.get(arch, arch) or platform.machine()
    blueprint = Blueprint(arch, version or driver_files().version, mps, image_release)
    LAYOUTS[name].draw(blueprint)
    return blueprint.entries


def _place(path, entry):
    _make_folder(path.parent)
    if isinstance(entry, Special) and entry.file_type == stat.S_IFDIR:
        _make_folder(path)
        return
    if path.is_dir() and not path.is_symlink():
        try:
            path.rmdir()
        except OSError:
            return  # whoever made the node has its own files there, in place of a link into /usr
    temporary = path.with_name(f".{path.name}.new")
    match entry:
        case Link(target):
            temporary.symlink_to(target)
        case Special(file_type, device):
            with suppress(PermissionError):
                os.mknod(temporary, file_type | 0o666, device)
        case bytes():
            temporary.write_bytes(entry)
            temporary.chmod(0o755 if entry.startswith(b"\x7fELF") else 0o644)
        case Path():
            try:
                os.link(entry, temporary)
            except OSError:
                shutil.copy(entry, temporary)
    with suppress(FileNotFoundError):
        temporary.replace(path)
    temporary.unlink(missing_ok=True)  # renaming onto another link to the same file does nothing


def _make_folder(folder):
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir()
        folder.chmod(0o755)
