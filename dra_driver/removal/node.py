"""What a removed plugin leaves on its node."""

import fcntl
import os
import re
import socket
import time
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dra_driver.models.prepared import PreparedClaim
from dra_driver.names import DRIVER_NAME
from dra_driver.node_state.cdi_files import CdiFiles
from dra_driver.node_state.mps_folders import MpsFolders
from dra_driver.node_state.records import NewerFormat, decode_record
from dra_driver.node_state.usage import marker_path
from dra_driver.problems import ProblemError
from dra_driver.removal.gpus import GpuRestorer
from dra_driver.removal.leftover import Leftover, StillInstalled
from dra_driver.removal.reasons import RemovalReason
from dra_driver.supervisor.status import read_status

OWN_PROC = Path("/proc")
_LOCK = "plugin.lock"


@dataclass(frozen=True, kw_only=True)
class NodePaths:
    """As this process sees them."""

    host_root: Path
    plugin_folder: Path
    registrar_folder: Path
    cdi_root: Path

    def has_traces(self) -> bool:
        return os.path.exists(self.plugin_folder) or bool(CdiFiles(self.cdi_root).uids())


@contextmanager
def keep_plugin_out(paths: NodePaths) -> Iterator[None]:
    """A plugin that starts meanwhile waits for this lock."""
    if not (paths.plugin_folder / _LOCK).exists():
        yield
        return
    with open(paths.plugin_folder / _LOCK, "rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StillInstalled("the kubelet plugin is running, and cleans up itself") from None
        yield


def claims_of_containers(host_root: Path) -> set[str]:
    """Refuses where it could not tell an unused claim from one whose containers it cannot see.

    It reads every process's mount table. The plugin's quicker way, one for each namespace, takes
    CAP_SYS_PTRACE, and without that would find nothing in use.
    """
    procs = [it for it in {host_root / "proc", OWN_PROC} if (it / "1/mountinfo").exists()]
    if not procs:
        raise ProblemError(
            RemovalReason.PROCESSES_HIDDEN,
            "cannot see the node's processes, and so not what is in use",
            "run this as root on the node, or in a privileged pod with hostPID",
        )
    marker = re.compile(f" {re.escape(marker_path(''))}([a-z0-9-]+) ")
    uids: set[str] = set()
    for proc in procs:
        for pid in filter(str.isdecimal, os.listdir(proc)):
            try:
                uids.update(marker.findall((proc / pid / "mountinfo").read_text(errors="replace")))
            except PermissionError:
                raise
            except OSError:
                continue  # it has exited
    return uids


class NodeSurvey:
    """Only reads. A daemon that is still running is given `patience_seconds` to stop."""

    def __init__(
        self,
        paths: NodePaths,
        in_use: Set[str],
        gpus: GpuRestorer,
        patience_seconds: float,
    ) -> None:
        self._paths, self._gpus, self._patience_seconds = paths, gpus, patience_seconds
        self._specs = CdiFiles(paths.cdi_root)
        self._folders = MpsFolders(paths.plugin_folder)
        self._claims_folder = paths.plugin_folder / "claims"
        self._boot_id = (paths.host_root / "proc/sys/kernel/random/boot_id").read_text().strip()
        self._records: dict[str, PreparedClaim] = {}
        self._too_new: set[str] = set()
        with suppress(FileNotFoundError):
            os.listdir(self._claims_folder)  # `glob` would take a refusal for an empty folder
        for path in self._claims_folder.glob("*.json"):
            try:
                self._records[path.stem] = decode_record(path.read_bytes())
            except NewerFormat:
                self._too_new.add(path.stem)
            except ValueError:
                continue
        files = {path.name.partition(".")[0] for path in self._claims_folder.glob("*.json*")}
        self._uids = files | self._specs.uids()
        self._kept = (self._uids & in_use) | self._too_new
        kept_records = [self._records[uid] for uid in self._kept & self._records.keys()]
        self._needed_daemons = {daemon.id for it in kept_records for daemon in it.daemons}
        # A reboot has undone all that the others did to a GPU.
        self._current = {uid for uid, it in self._records.items() if it.boot_id == self._boot_id}
        self._in_force = [it for it in kept_records if it.ref.uid in self._current]
        # Such a claim may be relying on any daemon, and on any GPU's settings.
        self._blind = bool(self._kept - self._records.keys())

    def leftovers(self) -> list[Leftover]:
        found = [self._claim(uid) for uid in sorted(self._uids)]
        recorded = {daemon.id for it in self._records.values() for daemon in it.daemons}
        for daemon_id in sorted(self._folders.ids() - recorded):
            name = f"MPS folder and mounts {self._folders.of(daemon_id).pipe.parent}"
            remove = partial(self._remove_daemon, daemon_id)
            found.append(Leftover(name, remove, self._why_keep_effects([daemon_id])))
        if not any(it.kept_because for it in found):
            found += self._own_files()
        return found

    def _claim(self, uid: str) -> Leftover:
        record = self._records.get(uid)
        daemons = [it.id for it in record.daemons] if record else []
        daemons = [it for it in daemons if it not in self._needed_daemons]
        changes = dict(self._gpu_changes(record)) if record and uid in self._current else {}
        files = sorted(self._claims_folder.glob(f"{uid}.json*"))
        parts = [
            *(["CDI spec"] if self._specs.path(uid).exists() else []),
            *(["MPS folder and mounts"] if self._folders.ids().intersection(daemons) else []),
            *changes,
            *(["record" if record else "unreadable record"] if files else []),
        ]

        def remove() -> None:
            self._specs.remove(uid)
            for daemon_id in daemons:
                self._remove_daemon(daemon_id)
            for undo in changes.values():
                undo()
            # Last, so that a failure above can be tried again.
            for path in files:
                path.unlink(missing_ok=True)

        if uid in self._too_new:
            kept_because = "a later release wrote it; use that release's gpu-dra"
        elif uid in self._kept:
            kept_because = "it is in use"
        else:
            kept_because = self._why_keep_effects(daemons) if daemons or changes else ""
        name = f"claim {record.ref if record else uid}: {', '.join(parts)}"
        return Leftover(name, remove, kept_because)

    def _gpu_changes(self, record: PreparedClaim) -> Iterator[tuple[str, Callable[[], None]]]:
        """Those that no kept claim relies on, each with its undo, in the order of undoing."""
        gpus, kept = self._gpus, self._in_force
        for setting in record.settings:
            if all(it.uuid != setting.uuid for other in kept for it in other.settings):
                name = f"compute mode and time slice of {setting.uuid}"
                yield name, partial(gpus.restore, setting)
        for uuid, slot in record.instances:
            if all((uuid, slot) not in other.instances for other in kept):
                name = f"MIG instance at memory slice {slot.start} of {uuid}"
                yield name, partial(gpus.destroy_instance, uuid, slot)
        for mode in record.mig_modes:
            if mode.enabled != mode.previous and all(mode.uuid not in it.held_gpus for it in kept):
                yield f"MIG mode of {mode.uuid}", partial(gpus.restore_mig_mode, mode)

    def _why_keep_effects(self, daemon_ids: list[str]) -> str:
        if self._blind:
            return "a claim whose record cannot be read may be using it"
        if not self._patience_seconds and any(map(self._is_running, daemon_ids)):
            return "its MPS daemon is running; clean up the cluster first"
        return ""

    def _is_running(self, daemon_id: str) -> bool:
        return read_status(self._folders.of(daemon_id).status).running

    def _remove_daemon(self, daemon_id: str) -> None:
        deadline = time.monotonic() + self._patience_seconds
        while self._is_running(daemon_id):
            if time.monotonic() > deadline:
                raise ProblemError(
                    RemovalReason.DAEMON_RUNNING,
                    f"the MPS daemon {daemon_id} has not stopped",
                    "run this again once its pod is gone",
                )
            time.sleep(0.2)
        self._folders.remove(daemon_id)

    def _own_files(self) -> list[Leftover]:
        """NVIDIA's driver uses the same folder and socket names, so nothing goes wholesale."""
        folder = self._paths.plugin_folder
        sockets = (folder / "dra.sock", self._paths.registrar_folder / f"{DRIVER_NAME}-reg.sock")
        files = [*filter(_is_dead_socket, sockets), *folder.glob("health.json*")]
        found = [Leftover(str(path), path.unlink) for path in files]
        if any((folder / name).exists() for name in ("claims", "daemons", _LOCK)):
            found.append(
                Leftover(f"the plugin's lock and folders in {folder}", self._remove_folders)
            )
        return found

    def _remove_folders(self) -> None:
        folder = self._paths.plugin_folder
        for name in ("claims", "daemons"):
            with suppress(FileNotFoundError):
                (folder / name).rmdir()
        (folder / _LOCK).unlink(missing_ok=True)
        with suppress(OSError):  # it holds another driver's files, or is a mount point here
            folder.rmdir()


def _is_dead_socket(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(1)
        try:
            client.connect(str(path))
        except ConnectionRefusedError:
            return True
        except OSError:
            pass
    return False
