"""From an mpsConfig to a control daemon."""

import hashlib

from dra_driver.models.config import MpsConfig
from dra_driver.models.config_parsing import ConfigError, Mistake
from dra_driver.models.inventory import Device
from dra_driver.models.prepared import Daemon, Limits
from dra_driver.models.quantity import MIB, format_quantity
from dra_driver.models.shapes import is_volta_or_later

_FOR_ALL = "defaultPinnedDeviceMemoryLimit"
_PER_DEVICE = "defaultPerDevicePinnedMemoryLimit"


def plan_daemon(claim_uid: str, devices: list[Device], config: MpsConfig, shm_mib: int) -> Daemon:
    """`shm_mib` is the operator's default, and the ceiling."""
    by_uuid = {device.uuid: device for device in sorted(devices, key=lambda device: device.uuid)}
    if config.shm_size and config.shm_size > shm_mib:
        raise mistake(
            f"is {size(config.shm_size)}, but may be at most {size(shm_mib)} on this node, "
            "by the Helm value mps.shmSize",
            "shmSize",
        )
    if config.multi_user:
        for device in devices:
            _check_multi_user(device)
    digest = hashlib.sha256(",".join(by_uuid).encode()).hexdigest()
    return Daemon(
        id=f"{claim_uid}-{digest[:5]}",
        uuids=tuple(by_uuid),
        limits=plan_limits(list(by_uuid.values()), config),
        multi_user=bool(config.multi_user),
        shm_mib=config.shm_size or shm_mib,
    )


def plan_limits(devices: list[Device], config: MpsConfig, most_mib: int = 0) -> Limits:
    """An index in the config counts into `devices`."""
    uuids = [device.uuid for device in devices]
    asked: dict[str, tuple[int, tuple[str, ...]]] = {}
    if config.default_pinned_device_memory_limit:
        asked = dict.fromkeys(uuids, (config.default_pinned_device_memory_limit, (_FOR_ALL,)))
    named = set()
    for key, mib in (config.default_per_device_pinned_memory_limit or {}).items():
        uuid = uuids[int(key)] if key.isdecimal() and int(key) < len(uuids) else key
        if uuid not in uuids:
            allowed = ", ".join(f"{index} or {uuid}" for index, uuid in enumerate(uuids))
            text = f'has the key "{key}", which is no device of this config; allowed: {allowed}'
            raise mistake(text, _PER_DEVICE)
        if uuid in named:
            raise mistake(f"names {uuid} twice, but may name it only once", _PER_DEVICE)
        named.add(uuid)
        asked[uuid] = mib, (_PER_DEVICE, key)
    for device in devices:
        mib, path = asked.get(device.uuid, (0, ()))
        # Where NVML has no figure, any limit passes that fits the daemon's integer.
        most = most_mib or (device.memory_bytes or 0) // MIB or 1 << 24
        if mib > most:
            bound = "the claim's share" if most_mib else f"the memory of {device.name}"
            raise mistake(f"is {size(mib)}, but may be at most {size(most)}, {bound}", *path)
    return Limits(
        # The daemon ignores 0, so with NVIDIA's driver it has always meant no limit.
        thread_percentage=config.default_active_thread_percentage or None,
        memory_mib={uuid: mib for uuid, (mib, _) in asked.items()},
    )


def _check_multi_user(device: Device) -> None:
    if not is_volta_or_later(device):
        capability = device.gpu.cuda_compute_capability
        raise mistake(
            f"is true, but needs compute capability 7.0, and {device.name} has {capability}",
            "multiUser",
        )


def mistake(text: str, *path: str) -> ConfigError:
    return ConfigError(Mistake(("sharing", "mpsConfig", *path), text))


def size(mib: int) -> str:
    return format_quantity(mib * MIB)
