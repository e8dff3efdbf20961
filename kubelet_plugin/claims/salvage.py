"""Rebuilds a lost record from what exists: the CDI spec, daemons' folders and Deployments.

The result is enough to keep the devices from other claims, and to undo everything. If the claim
still exists, it is then planned again, which makes the record whole.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from dra_driver.models.claims import AllocatedDevice, ClaimRef
from dra_driver.models.inventory import Device, Inventory, stand_in_uuid
from dra_driver.models.partitions import Slot
from dra_driver.models.prepared import (
    Daemon,
    GpuSetting,
    Phase,
    PreparedClaim,
    PreparedDevice,
    Share,
)
from dra_driver.models.quantity import MIB
from dra_driver.models.shapes import parse_name
from dra_driver.names import MPS_PIPE_DIRECTORY
from dra_driver.node_state.cdi_files import CdiFiles
from dra_driver.node_state.records import RecordStore
from dra_driver.nvml.modes import ComputeMode
from dra_driver.problems import ProblemError
from kubelet_plugin.cdi.specs import CARVED_VARIABLE, CLAIM_VARIABLE
from kubelet_plugin.claims.calls import Call, Locks
from kubelet_plugin.claims.machine import Machine
from kubelet_plugin.claims.reader import is_uid
from kubelet_plugin.mps.daemons import Daemons
from kubelet_plugin.mps.manifests import DaemonRecord
from kubelet_plugin.planning.facts import Grant
from kubelet_plugin.planning.plan import ADMIN_SUFFIX, REPEAT_MARK, prepared_device

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Salvager:
    machine: Machine
    store: RecordStore
    specs: CdiFiles
    daemons: Daemons
    locks: Locks
    lost: set[str]  # claim UIDs, until each has a record again

    def salvage_all(self, inventory: Inventory, call: Call) -> None:
        """Must succeed before any claim is admitted or undone: a lost one may share its GPU."""
        # Those with no spec come last, when it is known which GPUs are idle.
        for uid in sorted(self.lost.copy(), key=lambda uid: self.specs.read(uid) is None):
            self.salvage(uid, inventory, call)

    def salvage(self, uid: str, inventory: Inventory, call: Call) -> None:
        with self.locks.hold("claim", [uid], call):
            if uid in self.lost and is_uid(uid):
                record = self._rebuild(self._from_spec(uid, inventory), call)
                if not record.devices:
                    self._reset_idle_gpus(inventory)
                self.store.note(record)
            self.lost.discard(uid)

    def _from_spec(self, uid: str, inventory: Inventory) -> PreparedClaim:
        blank = PreparedClaim(
            ref=ClaimRef(uid=uid, namespace="", name=""),
            boot_id=self.machine.boot_id,
            phase=Phase.PREPARED,
            salvaged=True,
        )
        try:
            spec = self.specs.read(uid) or {}
            namespace, _, name = _variables(spec).get(CLAIM_VARIABLE, "").partition("/")
            ref = ClaimRef(uid=uid, namespace=namespace, name=name)
            devices = tuple(self._devices(uid, spec, inventory))
        except (AttributeError, LookupError, TypeError, ValueError):
            return blank  # the spec is damaged too
        return blank.model_copy(update={"ref": ref, "devices": devices})

    def _devices(
        self, uid: str, spec: dict[str, Any], inventory: Inventory
    ) -> Iterator[PreparedDevice]:
        for entry in spec.get("devices", ()):
            name = entry["name"].removeprefix(f"{uid}-").partition(REPEAT_MARK)[0]
            allocation = AllocatedDevice(
                request="",
                pool=self.machine.name,
                device=name.removesuffix(ADMIN_SUFFIX),
                admin_access=name.endswith(ADMIN_SUFFIX),
            )
            device = inventory.offers.get(parse_name(allocation.device)[0])
            if place := _variables(entry).get(CARVED_VARIABLE):
                yield _carved_device(entry, allocation, place, device)
            elif device:
                grant = Grant(allocation, device)
                found = prepared_device(uid, grant, _daemon(entry))
                share = _share(entry) if grant.shape else None
                yield found.model_copy(update={"share": share, "slot": None})

    def _rebuild(self, record: PreparedClaim, call: Call) -> PreparedClaim:
        settings = {
            device.uuid: _likely_setting(device)
            for device in record.devices
            if device.uuid == device.gpu_uuid and not device.allocation.admin_access
        }
        mounted = {device.daemon_id for device in record.devices}
        daemons, boot_id = [], record.boot_id
        for daemon_id in sorted(self.daemons.folders.ids()):
            if daemon_id in mounted or daemon_id.startswith(f"{record.ref.uid}-"):
                found = DaemonRecord.on(self.daemons.deployment(daemon_id, call) or {})
                daemons.append(found.daemon if found else Daemon(id=daemon_id))
                if found:
                    settings |= {setting.uuid: setting for setting in found.settings}
                    boot_id = found.boot_id
        changes = {"daemons": tuple(daemons), "settings": tuple(settings.values())}
        return record.model_copy(update=changes | {"boot_id": boot_id})

    def _reset_idle_gpus(self, inventory: Inventory) -> None:
        """The claim may have changed a GPU before it got its spec, and nothing says which."""
        current = (r for r in self.store.all() if r.boot_id == self.machine.boot_id)
        held = {uuid for record in current for uuid in record.held_gpus}
        for uuid in (gpu.uuid for gpu in inventory.gpus if gpu.uuid not in held):
            try:
                if self.machine.gpus.compute_mode(uuid) is ComputeMode.EXCLUSIVE_PROCESS:
                    self.machine.gpus.set_compute_mode(uuid, ComputeMode.DEFAULT)
                self.machine.gpus.set_time_slice(uuid, 0)
            except ProblemError as error:
                log.warning("cannot reset %s: %s", uuid, error)


def _carved_device(
    entry: dict[str, Any], allocation: AllocatedDevice, place: str, device: Device | None
) -> PreparedDevice:
    gpu_uuid, profile_id, start, size = place.split("/")
    slot, daemon = (
        Slot(profile_id=int(profile_id), start=int(start), size=int(size)),
        _daemon(entry),
    )
    return PreparedDevice(
        allocation=allocation,
        uuid=device.uuid if device else stand_in_uuid(gpu_uuid, slot),
        gpu_uuid=gpu_uuid,
        cdi_name=entry["name"],
        daemon_id=daemon.id if daemon else None,
        slot=slot,
    )


def _likely_setting(device: PreparedDevice) -> GpuSetting:
    if device.daemon_id:
        return GpuSetting(uuid=device.uuid, compute_mode=ComputeMode.EXCLUSIVE_PROCESS)
    # Whether the time slice was changed cannot be read, so it is reset anyway.
    return GpuSetting(uuid=device.uuid, compute_mode=ComputeMode.DEFAULT, time_slice=1)


def _variables(part: dict[str, Any]) -> dict[str, str]:
    return dict(entry.split("=", 1) for entry in part.get("containerEdits", {}).get("env", ()))


def _daemon(entry: dict[str, Any]) -> Daemon | None:
    for mount in entry["containerEdits"].get("mounts", ()):
        if mount["containerPath"] == MPS_PIPE_DIRECTORY:
            return Daemon(id=PurePosixPath(mount["hostPath"]).parent.name)
    return None


def _share(entry: dict[str, Any]) -> Share:
    """The limits that its containers were given, which is all that they can use."""
    variables = _variables(entry)
    return Share(
        memory_mib=int(variables.get("GPU_DRA_MEMORY_BYTES", 0)) // MIB,
        compute=int(variables.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", 0)),
    )
