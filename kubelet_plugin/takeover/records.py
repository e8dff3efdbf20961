"""A claim of NVIDIA's checkpoint as a record of ours: enough to guard its devices, and to undo."""

from collections.abc import Iterator, Set

from dra_driver.models.claims import ClaimRef
from dra_driver.models.inventory import Inventory
from dra_driver.models.prepared import Adoption, GpuSetting, Phase, PreparedClaim, PreparedDevice
from dra_driver.nvml.modes import ComputeMode
from kubelet_plugin.takeover.checkpoint import Group, TheirClaim, TheirDevice


def as_record(
    claim: TheirClaim, ref: ClaimRef, boot_id: str, daemon_ids: Set[str], inventory: Inventory
) -> PreparedClaim:
    devices, settings = [], {}
    for group in claim.groups:
        for device in _devices(claim, group, inventory):
            devices.append(device)
            is_whole = device.uuid == device.gpu_uuid and not device.allocation.admin_access
            if is_whole and claim.has_config:
                settings[device.uuid] = _setting(device.uuid, group)
    return PreparedClaim(
        ref=ref,
        boot_id=boot_id,
        # No container was given what was only begun.
        phase=Phase.PREPARED if claim.completed else Phase.RELEASING,
        devices=tuple(devices),
        settings=tuple(settings.values()),
        adopted=Adoption(daemon_ids=tuple(sorted(daemon_ids))),
    )


def _setting(uuid: str, group: Group) -> GpuSetting:
    if group.config_state.daemon_id:
        return GpuSetting(uuid=uuid, compute_mode=ComputeMode.EXCLUSIVE_PROCESS)
    # Older releases do not record whether they set a time slice, so it is reset anyway.
    return GpuSetting(uuid=uuid, compute_mode=ComputeMode.DEFAULT, time_slice=1)


def _devices(claim: TheirClaim, group: Group, inventory: Inventory) -> Iterator[PreparedDevice]:
    for choice in group.devices or ():
        if theirs := choice.gpu or choice.mig or choice.vfio:
            uuid, gpu_uuid = _identify(theirs, inventory)
            for allocation in claim.allocations:
                if allocation.device == theirs.device.name:
                    yield PreparedDevice(
                        allocation=allocation,
                        uuid=uuid,
                        gpu_uuid=gpu_uuid,
                        cdi_name=f"{claim.uid}-{allocation.device}",
                        adopted_cdi_ids=theirs.device.cdi_ids,
                    )


def _identify(theirs: TheirDevice, inventory: Inventory) -> tuple[str, str]:
    """The UUIDs of the device and of its GPU."""
    migs = [(mig, gpu) for gpu in inventory.gpus for mig in gpu.mig_devices]
    if concrete := theirs.concrete:
        # The UUID that it records for an instance which it carved may be the GPU's.
        ids = (concrete.parent_uuid, concrete.gi_id, concrete.ci_id)
        found = (
            m.uuid for m, g in migs if (g.uuid, m.gpu_instance_id, m.compute_instance_id) == ids
        )
        return next(found, concrete.mig_uuid), concrete.parent_uuid
    uuid = theirs.info.uuid if theirs.info else ""
    return uuid, next((gpu.uuid for mig, gpu in migs if mig.uuid == uuid), uuid)
