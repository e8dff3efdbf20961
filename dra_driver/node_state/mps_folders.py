"""The folders that an MPS daemon shares with its clients (pipe, shm) and the plugin (status)."""

import ctypes
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from dra_driver.models.prepared import ID_PATTERN
from dra_driver.node_state.files import not_writable
from dra_driver.node_state.reasons import StateReason
from dra_driver.problems import ProblemError

_NOSUID_NODEV_NOEXEC = 2 | 4 | 8
_DETACH_NOFOLLOW = 2 | 8
_PIPE_MIB = 16


class Tmpfs:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)

    def is_mounted(self, path: Path) -> bool:
        return os.path.ismount(path)

    def mount(self, path: Path, size_mib: int) -> None:
        options = f"size={size_mib}m,mode=1777".encode()
        flags = ctypes.c_ulong(_NOSUID_NODEV_NOEXEC)
        if self._libc.mount(b"gpu-dra-mps", bytes(path), b"tmpfs", flags, options):
            raise _cannot("mount", path)

    def unmount(self, path: Path) -> None:
        if self._libc.umount2(bytes(path), _DETACH_NOFOLLOW):
            raise _cannot("unmount", path)


def _cannot(verb: str, path: Path) -> ProblemError:
    return ProblemError(
        StateReason.CANNOT_MOUNT,
        f"cannot {verb} the tmpfs at {path}: {os.strerror(ctypes.get_errno())}",
        "run the plugin as root, in a privileged container",
    )


@dataclass(frozen=True)
class DaemonFolders:
    pipe: Path
    shm: Path
    status: Path


class MpsFolders:
    """What tenants can write to is a tmpfs: they cannot fill the node's disk, and removing it is
    an unmount, which follows none of their links."""

    def __init__(self, plugin_folder: Path, tmpfs: Tmpfs | None = None) -> None:
        self._folder = plugin_folder / "daemons"
        self._tmpfs = tmpfs or Tmpfs()

    def of(self, daemon_id: str) -> DaemonFolders:
        folder = self._folder / daemon_id
        return DaemonFolders(folder / "pipe", folder / "shm", folder / "status")

    def ids(self) -> set[str]:
        folders = (path for path in self._folder.glob("*") if path.is_dir())
        return {path.name for path in folders if re.fullmatch(ID_PATTERN, path.name)}

    def are_whole(self, daemon_id: str) -> bool:
        folders = self.of(daemon_id)
        return folders.status.is_dir() and all(
            map(self._tmpfs.is_mounted, (folders.pipe, folders.shm))
        )

    def create(self, daemon_id: str, shm_mib: int) -> None:
        folders = self.of(daemon_id)
        try:
            self._folder.mkdir(mode=0o711, exist_ok=True)
            for path in (folders.status, folders.pipe, folders.shm):
                path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise not_writable(self._folder / daemon_id, error) from error
        for path, size_mib in ((folders.pipe, _PIPE_MIB), (folders.shm, shm_mib)):
            if not self._tmpfs.is_mounted(path):
                self._tmpfs.mount(path, size_mib)

    def remove(self, daemon_id: str) -> None:
        folders = self.of(daemon_id)
        for path in (folders.pipe, folders.shm):
            while self._tmpfs.is_mounted(path):
                self._tmpfs.unmount(path)
        if (self._folder / daemon_id).exists():
            shutil.rmtree(self._folder / daemon_id)
