"""The plugin's state: one file for each claim, so that a write or a fault costs only one.

A file is `{"version": 1, "checksum": CRC-32, "claim": PreparedClaim}`. A release may add fields
within a version. The checksum covers the JSON as stored, whatever the reader knows of it.
"""

import json
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

from dra_driver.models.prepared import PreparedClaim
from dra_driver.node_state.files import TEMPORARY_SUFFIX, not_writable, replace_file
from dra_driver.node_state.reasons import StateReason
from dra_driver.problems import Problem, ProblemError

FORMAT_VERSION = 1


class NewerFormat(Exception):
    pass


def encode_record(record: PreparedClaim) -> bytes:
    claim = _canonical(record.to_json())
    return b'{"version":%d,"checksum":%d,"claim":%b}' % (FORMAT_VERSION, zlib.crc32(claim), claim)


def decode_record(data: bytes) -> PreparedClaim:
    """Raises NewerFormat, or ValueError for anything else that is not a whole record."""
    try:
        stored = json.loads(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    version = stored.get("version") if isinstance(stored, dict) else None
    if type(version) is not int:
        raise ValueError("it names no format version")
    if version > FORMAT_VERSION:
        raise NewerFormat(version)
    if stored.get("checksum") != zlib.crc32(_canonical(stored.get("claim"))):
        raise ValueError("its checksum does not match")
    return PreparedClaim.model_validate(stored.get("claim"))


def _canonical(claim: object) -> bytes:
    return json.dumps(claim, sort_keys=True, separators=(",", ":")).encode()


@dataclass(frozen=True)
class Loaded:
    """The files that gave no record, by claim UID."""

    unreadable: dict[str, Problem]
    too_new: dict[str, Problem]


class RecordStore:
    """Reads come from memory. A writer holds its claim's lock."""

    def __init__(self, plugin_folder: Path) -> None:
        self._folder = plugin_folder / "claims"
        self._records: dict[str, PreparedClaim] = {}

    def load(self) -> Loaded:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for unfinished in self._folder.glob(f"*{TEMPORARY_SUFFIX}"):
            unfinished.unlink()
        loaded = Loaded({}, {})
        for path in sorted(self._folder.glob("*.json")):
            try:
                record = decode_record(path.read_bytes())
                if record.ref.uid != path.stem:
                    raise ValueError("it describes another claim")
                self._records[path.stem] = record
            except NewerFormat as version:
                loaded.too_new[path.stem] = Problem(
                    StateReason.TOO_NEW,
                    f"{path} has format version {version}, and this release reads {FORMAT_VERSION}",
                    "install the release that wrote it, and drain the node before going back",
                )
            except (ValueError, OSError) as error:
                loaded.unreadable[path.stem] = _keep_aside(path, error)
        return loaded

    def get(self, uid: str) -> PreparedClaim | None:
        return self._records.get(uid)

    def all(self) -> list[PreparedClaim]:
        return list(self._records.copy().values())

    def save(self, record: PreparedClaim) -> None:
        replace_file(self._path(record.ref.uid), encode_record(record), durable=True)
        self._records[record.ref.uid] = record

    def note(self, record: PreparedClaim) -> None:
        """For a change of phase that a restart can do without, so a full disk does not stop it."""
        try:
            self.save(record)
        except ProblemError:
            self._records[record.ref.uid] = record

    def remove(self, uid: str) -> None:
        # No fsync: a record that a power cut brings back is of an earlier boot, and is swept up.
        try:
            self._path(uid).unlink(missing_ok=True)
        except OSError as error:
            raise not_writable(self._path(uid), error) from error
        self._records.pop(uid, None)

    def _path(self, uid: str) -> Path:
        return self._folder / f"{uid}.json"


def _keep_aside(path: Path, error: Exception) -> Problem:
    aside = path.rename(path.with_name(f"{path.name}.unreadable-{time.time_ns()}"))
    return Problem(
        StateReason.UNREADABLE,
        f"{path} could not be read ({str(error).splitlines()[0]}), and is kept as {aside.name}",
        "the plugin rebuilds it by itself, but check the node's disk",
    )
