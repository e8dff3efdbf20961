"""health.json: NVML reports an XID only once, so a restarted plugin must remember it."""

import logging
from pathlib import Path

from dra_driver.models.base import Model
from kubelet_plugin.hardware.boot import read_boot_id
from kubelet_plugin.hardware.roster import Roster

log = logging.getLogger(__name__)


class _Saved(Model):
    # Times in the roster are of CLOCK_MONOTONIC, which all processes of one boot share.
    boot_id: str
    roster: Roster


class RosterStore:
    """Never raises: health goes on from memory when the disk fails."""

    def __init__(self, state_folder: Path, host_root: Path) -> None:
        self._path = state_folder / "health.json"
        try:
            self._boot_id = read_boot_id(host_root)
        except OSError:
            self._boot_id = ""
        self._saved: Roster | None = None

    def load(self) -> Roster:
        try:
            saved = _Saved.model_validate_json(self._path.read_bytes())
            if not saved.roster.looks.keys() >= set(saved.roster.uuids.values()):
                raise ValueError("it lists a GPU that it does not describe")
        except FileNotFoundError:
            return Roster()
        except (OSError, ValueError) as error:
            log.warning("%s cannot be read, and is set aside: %s", self._path, error)
            self._set_aside()
            return Roster()
        return saved.roster if saved.boot_id == self._boot_id else Roster()

    def save(self, roster: Roster) -> None:
        if roster == self._saved:
            return
        draft = self._path.with_suffix(".new")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # No fsync: after a power cut the file is of an earlier boot, and void.
            saved = _Saved(boot_id=self._boot_id, roster=roster)
            draft.write_text(saved.model_dump_json(by_alias=True, exclude_none=True))
            draft.replace(self._path)
            self._saved = roster
        except OSError as error:
            log.warning("GPU faults will not survive a restart of the plugin: %s", error)

    def _set_aside(self) -> None:
        try:
            self._path.replace(self._path.with_suffix(".unreadable"))
        except OSError as error:
            log.warning("%s cannot be set aside: %s", self._path, error)
