"""Rebuilds a lost record from what exists: the CDI spec, daemons' folders and Deployments.

The result is enough to keep the devices from other claims, and to undo everything. If the claim
still exists, it is then planned again, which makes the record whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from dra_driver.nvml.modes import ComputeMode

from dra_driver.models.claims import AllocatedDevice, ClaimRef
from dra_driver.models.inventory import Inventory
from dra_driver.models.prepared import Daemon, GpuSetting, Phase, PreparedClaim, PreparedDevice
from dra_driver.models.shapes import parse_name
from dra_driver.names import MPS_PIPE_DIRECTORY
from dra_driver.node_state.cdi_files import CdiFiles
from dra_driver.node_state.records import RecordStore
from kubelet_plugin.cdi.specs import CLAIM_VARIABLE
from kubelet_plugin.claims.calls import Call, Locks
from kubelet_plugin.claims.machine import Machine
from kubelet_plugin.claims.reader import is_uid
from kubelet_plugin.mps.daemons import Daemons
from kubelet_plugin.mps.manifests import DaemonRecord
from kubelet_plugin.planning.facts import Grant
from kubelet_plugin.planning.plan import ADMIN_SUFFIX, REPEAT_MARK, prepared_device


@dataclass(frozen=True, kw_only=True)
class Salvager:
    machine: Machine
    store: RecordStore
    specs: CdiFiles
    daemons: Daemons
    locks: Locks
    lost: set[str]  # claim UIDs, until each has a record again

    def salvage_all(self, inventory: Inventory, call: Call) -> None:
        """Must succeed before any new claim is admitted, as a lost one may hold its devices."""
        for uid in self.lost.copy():
            with self.locks.hold("claim", [uid], call):
                self.salvage(uid, inventory, call)

    def salvage(self, uid: str, inventory: Inventory, call: Call) -> None:
        """The caller holds the claim's lock."""
        if uid in self.lost and is_uid(uid):
            self.store.note(self._rebuild(uid, inventory, call))
        self.lost.discard(uid)

    def _rebuild(self, uid: str, inventory: Inventory, call: Call) -> PreparedClaim:
        spec = self.specs.read(uid) or {}
        devices = list(self._devices(uid, spec, inventory))
        # Whether the time slice was changed cannot be read, so it is reset anyway.
        settings = {
            device.uuid: GpuSetting(
                uuid=device.uuid, compute_mode=ComputeMode.DEFAULT, time_slice=1
            )
            for device in devices
            if device.uuid == device.gpu_uuid and not device.allocation.admin_access
        }
        mounted = set(_daemon_ids(spec))
        daemons, boot_id = [], self.machine.boot_id
        for daemon_id in sorted(self.daemons.folders.ids()):
            if daemon_id in mounted or daemon_id.startswith(f"{uid}-"):
                found = DaemonRecord.on(self.daemons.deployment(daemon_id, call) or {})
                daemons.append(found.daemon if found else Daemon(id=daemon_id))
                if found:
                    settings |= {setting.uuid: setting for setting in found.settings}
                    boot_id = found.boot_id
        return PreparedClaim(
            ref=_ref(uid, spec),
            boot_id=boot_id,
            phase=Phase.PREPARED,
            devices=tuple(devices),
            daemons=tuple(daemons),
            settings=tuple(settings.values()),
            salvaged=True,
        )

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
            if device := inventory.devices.get(parse_name(allocation.device)[0]):
                yield prepared_device(uid, Grant(allocation, device), None)


def _ref(uid: str, spec: dict[str, Any]) -> ClaimRef:
    variables = dict(entry.split("=", 1) for entry in spec.get("containerEdits", {}).get("env", ()))
    namespace, _, name = variables.get(CLAIM_VARIABLE, "").partition("/")
    return ClaimRef(uid=uid, namespace=namespace, name=name)


def _daemon_ids(spec: dict[str, Any]) -> Iterator[str]:
    for device in spec.get("devices", ()):
        for mount in device["containerEdits"].get("mounts", ()):
            if mount["containerPath"] == MPS_PIPE_DIRECTORY:
                yield PurePosixPath(mount["hostPath"]).parent.name
