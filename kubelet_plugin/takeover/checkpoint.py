"""Reads the checkpoint of NVIDIA's plugin, in its formats v1 and v2."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from dra_driver.models.base import Model
from dra_driver.models.claims import AllocatedDevice, Claim

_V2_START = re.compile(r'"v2":(?=\{"checksum":)')
_CHECKSUM = re.compile(r'^\{"checksum":([0-9]+)')


class _Info(Model):
    uuid: str


class _Concrete(Model):
    mig_uuid: str = Field(alias="migUUID")
    parent_uuid: str = Field(alias="parentUUID")
    gi_id: int
    ci_id: int


class _Reply(Model):
    name: str = Field(alias="DeviceName")
    cdi_ids: tuple[str, ...] | None = Field(default=None, alias="CDIDeviceIDs")


class TheirDevice(Model):
    info: _Info | None = None
    concrete: _Concrete | None = None  # for a MIG device, after v25.8
    device: _Reply


class _Choice(Model):
    gpu: TheirDevice | None = None
    mig: TheirDevice | None = None
    vfio: TheirDevice | None = None


class _ConfigState(Model):
    daemon_id: str | None = Field(default=None, alias="mpsControlDaemonID")


class Group(Model):
    """The devices that took one config."""

    devices: tuple[_Choice, ...] | None = None
    config_state: _ConfigState = _ConfigState()


@dataclass(frozen=True)
class TheirClaim:
    uid: str
    completed: bool
    allocations: tuple[AllocatedDevice, ...]
    has_config: bool
    groups: tuple[Group, ...]
    # Differs if NVIDIA's plugin prepares the same claim once more, for other pods.
    fingerprint: str

    @property
    def has_mig(self) -> bool:
        return any(choice.mig for group in self.groups for choice in group.devices or ())


@dataclass(frozen=True)
class Checkpoint:
    claims: tuple[TheirClaim, ...]
    boot_id: str | None  # older releases record none
    checksum_matches: bool


def parse_checkpoint(data: bytes) -> Checkpoint:
    """Raises ValueError for anything that is not one."""
    try:
        text = data.decode()
        stored = json.loads(text)
        content = stored.get("v2") or stored["v1"]
        boot_id = content.get("nodeBootID") or None
        entries = (content.get("preparedClaims") or {}).items()
        claims = tuple(_read_claim(uid, entry, boot_id) for uid, entry in entries)
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        raise ValueError("it does not have the form of a checkpoint") from error
    return Checkpoint(claims, boot_id and str(boot_id), _is_intact(text))


def _read_claim(uid: str, entry: dict[str, Any], boot_id: object) -> TheirClaim:
    metadata = {"uid": uid, "namespace": "", "name": ""}
    claim = Claim.from_api({"metadata": metadata, "status": entry.get("status")})
    groups = entry.get("preparedDevices") or ()
    identity = json.dumps([uid, boot_id, entry.get("status")], sort_keys=True)
    return TheirClaim(
        uid=uid,
        completed=entry.get("checkpointState", "PrepareCompleted") == "PrepareCompleted",
        allocations=claim.devices,
        has_config=bool(claim.configs),
        groups=tuple(map(Group.model_validate, groups)),
        fingerprint=f"{uid}/{hashlib.sha256(identity.encode()).hexdigest()[:16]}",
    )


def _is_intact(text: str) -> bool:
    """On the file's own bytes, since its fields vary by release."""
    if start := _V2_START.search(text):
        _, end = json.JSONDecoder().raw_decode(text, start.end())
        text = text[start.end() : end]
    claimed = _CHECKSUM.match(text)
    zeroed = _CHECKSUM.sub('{"checksum":0', text.strip())
    return claimed is not None and int(claimed[1]) == checksum(zeroed.encode())


def checksum(data: bytes) -> int:
    """32-bit FNV-1a, over the way in which Go dumps a slice of bytes."""
    value = 0x811C9DC5
    for byte in f"([]uint8)[{' '.join(map(str, data))}]".encode():
        value = (value ^ byte) * 0x01000193 & 0xFFFFFFFF
    return value
