"""The CDI spec of a prepared claim."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from dra_driver.driver_root import DriverFiles
from dra_driver.models.inventory import Device, Inventory
from dra_driver.models.prepared import Daemon, Limits, PreparedClaim, PreparedDevice
from dra_driver.models.quantity import MIB
from dra_driver.names import MPS_PIPE_DIRECTORY
from dra_driver.node_state.cdi_files import CDI_KIND, CdiFiles
from dra_driver.node_state.mps_folders import MpsFolders
from dra_driver.node_state.usage import marker_path
from dra_driver.problems import ProblemError
from kubelet_plugin.cdi.driver import driver_edits
from kubelet_plugin.cdi.edits import Edits, Mount
from kubelet_plugin.cdi.nodes import DeviceNodes
from kubelet_plugin.reasons import ClaimReason

# Also how a claim is found again if its record is lost.
CLAIM_VARIABLE = "GPU_DRA_CLAIM"
# And how its MIG instance is then told from a foreign one.
CARVED_VARIABLE = "GPU_DRA_CARVED"
_SHARED = ("rw", "nosuid", "nodev", "bind")
_END = "]}}"  # of the mounts, of containerEdits and of the spec


def cdi_id(device: PreparedDevice) -> str:
    return f"{CDI_KIND}={device.cdi_name}"


class SpecBuilder:
    def __init__(
        self, nodes: DeviceNodes, specs: CdiFiles, folders: MpsFolders, hook_path: str | None
    ) -> None:
        self._nodes, self._specs, self._folders, self._hook_path = nodes, specs, folders, hook_path

    def build(
        self, record: PreparedClaim, files: DriverFiles, inventory: Inventory
    ) -> dict[str, Any]:
        spec: dict[str, Any] = json.loads(self.encode(record, files, inventory))
        return spec

    def encode(self, record: PreparedClaim, files: DriverFiles, inventory: Inventory) -> bytes:
        daemons = {daemon.id: daemon for daemon in record.daemons}
        devices = {}
        for device in record.devices:
            hardware = _present(device.uuid, inventory, device.allocation.admin_access)
            edits = self._nodes.of(hardware, files)
            if slot := device.slot:
                place = f"{device.gpu_uuid}/{slot.profile_id}/{slot.start}/{slot.size}"
                edits += Edits(env=(f"{CARVED_VARIABLE}={place}",))
            if device.daemon_id:
                daemon = daemons[device.daemon_id]
                limits = device.share.limits if device.share else daemon.limits
                edits += self._mps_edits(daemon, limits)
                if len(daemon.uuids) == 1:
                    edits += Edits(env=tuple(_share_variables(limits, hardware)))
            devices[device.cdi_name] = {"name": device.cdi_name, "containerEdits": edits.to_json()}
        uid = record.ref.uid
        marker = Mount(str(self._specs.path(uid)), marker_path(uid), ("ro", "nosuid", "bind"))
        common = Edits(env=(f"{CLAIM_VARIABLE}={record.ref}",), mounts=(marker,))
        driver, driver_mounts = _driver_parts(files, self._hook_path)
        shared = (common + driver + self._nodes.common(files)).to_json()
        shared["mounts"] = shared.pop("mounts")  # last, for the driver's to follow
        spec = {
            "cdiVersion": "0.5.0",
            "kind": CDI_KIND,
            "devices": list(devices.values()),
            "containerEdits": shared,
        }
        return f"{json.dumps(spec).removesuffix(_END)}, {driver_mounts}{_END}".encode()

    def daemon_nodes(
        self, daemon: Daemon, files: DriverFiles, inventory: Inventory
    ) -> tuple[str, ...]:
        """The nodes that a daemon's server opens, as PATH=MAJOR:MINOR."""
        edits = self._nodes.common(files)
        for uuid in daemon.uuids:
            edits += self._nodes.of(_present(uuid, inventory), files)
        return tuple(f"{node.path}={node.major}:{node.minor}" for node in edits.device_nodes)

    def _mps_edits(self, daemon: Daemon, limits: Limits) -> Edits:
        folders = self._folders.of(daemon.id)
        return Edits(
            env=(
                f"CUDA_MPS_PIPE_DIRECTORY={MPS_PIPE_DIRECTORY}",
                *_limit_variables(limits, daemon.uuids),
            ),
            mounts=(
                Mount(str(folders.pipe), MPS_PIPE_DIRECTORY, _SHARED),
                Mount(str(folders.shm), "/dev/shm", _SHARED),
            ),
        )


@lru_cache(maxsize=4)
def _driver_parts(files: DriverFiles, hook_path: str | None) -> tuple[Edits, str]:
    """The mounts are most of a spec and the same in each, so they come apart, as JSON."""
    edits = driver_edits(files, hook_path)
    mounts = ", ".join(json.dumps(mount.to_json()) for mount in edits.mounts)
    return replace(edits, mounts=()), mounts


def _limit_variables(limits: Limits, uuids: tuple[str, ...]) -> list[str]:
    variables = []
    if limits.thread_percentage is not None:
        variables.append(f"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={limits.thread_percentage}")
    if limits.memory_mib:
        sizes = [limits.memory_mib.get(uuid) for uuid in uuids]
        # A client may be given only some of the devices, and so count them differently.
        keys = range(len(uuids)) if len(set(sizes)) == 1 else uuids
        listed = ",".join(f"{key}={mib}M" for key, mib in zip(keys, sizes, strict=True) if mib)
        variables.append(f"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT={listed}")
    return variables


def _share_variables(limits: Limits, device: Device) -> Iterator[str]:
    """For programs such as vLLM, which size themselves from the whole GPU's memory."""
    yield f"GPU_DRA_COMPUTE_FRACTION={(limits.thread_percentage or 100) / 100:g}"
    if size := limits.memory_mib.get(device.uuid, 0) * MIB or device.memory_bytes:
        yield f"GPU_DRA_MEMORY_BYTES={size}"
        if device.memory_bytes:
            yield f"GPU_DRA_MEMORY_FRACTION={size * 10_000 // device.memory_bytes / 10_000:g}"


def _present(uuid: str, inventory: Inventory, in_any_mode: bool = False) -> Device:
    gpus = [gpu.whole for gpu in inventory.gpus if in_any_mode]
    for device in (*inventory.offers.values(), *gpus):
        if device.uuid == uuid:
            return device
    raise ProblemError(
        ClaimReason.DEVICE_NOT_FOUND,
        f"the device {uuid}, for which the claim was prepared, is no longer on this node",
        "create the pod again",
    )
