"""The MIG devices that exist on a GPU, under the field names of models.inventory.MigDevice."""

from collections.abc import Callable
from typing import Any

import pynvml

from dra_driver.nvml import codes
from dra_driver.nvml.child.reading import Json, Reading

# NVML refuses an index past its last profile; this only bounds the search.
_MOST_PROFILES = 64


def list_devices(handle: Any, reading: Reading) -> dict[tuple[str, int, int], Any] | None:
    """Handles by UUID and instance IDs, or None outside MIG mode."""
    mode = reading.get("mig_enabled", pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return None
    devices = {}
    for index in range(reading.get("mig", pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        try:
            device = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
            identity = (
                pynvml.nvmlDeviceGetUUID(device),
                pynvml.nvmlDeviceGetGpuInstanceId(device),
                pynvml.nvmlDeviceGetComputeInstanceId(device),
            )
            devices[identity] = device
        except pynvml.NVMLError as error:
            if error.value != codes.NOT_FOUND:
                reading.note("mig", error)
    return devices


def describe(handle: Any, devices: dict[tuple[str, int, int], Any], reading: Reading) -> list[Json]:
    profiles = _profile_names(handle) if devices else {}
    described = []
    for (uuid, gpu_instance_id, compute_instance_id), device in devices.items():
        attributes = reading.get("mig_capacity", pynvml.nvmlDeviceGetAttributes, device)
        try:
            instance = pynvml.nvmlDeviceGetGpuInstanceById(handle, gpu_instance_id)
            info = pynvml.nvmlGpuInstanceGetInfo(instance)
            profile = _profile(device, profiles.get(info.profileId), attributes)
        except pynvml.NVMLError as error:
            reading.note("mig", error)
            continue
        described.append(
            {
                "uuid": uuid,
                "profile": profile,
                "profile_id": info.profileId,
                "placement_start": info.placement.start,
                "placement_size": info.placement.size,
                "gpu_instance_id": gpu_instance_id,
                "compute_instance_id": compute_instance_id,
                **(_capacity(attributes) if attributes else {}),
            }
        )
    return sorted(described, key=lambda mig: (mig["placement_start"], mig["compute_instance_id"]))


def profile_infos(handle: Any) -> list[Any]:
    return enumerated(lambda index: pynvml.nvmlDeviceGetGpuInstanceProfileInfo(handle, index))


def enumerated(read: Callable[[int], Any]) -> list[Any]:
    """NVML's profiles have gaps, which it does not support, and an end, which is invalid."""
    found = []
    for index in range(_MOST_PROFILES):
        try:
            found.append(read(index))
        except pynvml.NVMLError as error:
            if error.value == codes.INVALID_ARGUMENT:
                break
            if error.value != codes.NOT_SUPPORTED:
                raise
    return found


def _profile_names(handle: Any) -> dict[int, str]:
    infos = Reading().get("mig", profile_infos, handle) or ()
    return {info.id: info.name.removeprefix("MIG ") for info in infos}


def _profile(device: Any, instance_profile: str | None, attributes: Any) -> str:
    if instance_profile is None or attributes is None:
        # The device's own name ends in its profile, though not always with a suffix like +me.
        return str(pynvml.nvmlDeviceGetName(device).rpartition("MIG ")[2])
    if attributes.computeInstanceSliceCount < attributes.gpuInstanceSliceCount:
        return f"{attributes.computeInstanceSliceCount}c.{instance_profile}"
    return instance_profile


def _capacity(attributes: Any) -> Json:
    return {
        "memory_bytes": attributes.memorySizeMB << 20,
        "multiprocessors": attributes.multiprocessorCount,
        "copy_engines": attributes.sharedCopyEngineCount,
        "decoders": attributes.sharedDecoderCount,
        "encoders": attributes.sharedEncoderCount,
        "jpeg_engines": attributes.sharedJpegCount,
        "ofa_engines": attributes.sharedOfaCount,
    }
