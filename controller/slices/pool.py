"""The ResourceSlices that one node should have."""

import hashlib
import json
from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import cached_property

from controller.slices.devices import describe_device
from controller.slices.features import DEVICE_FIELDS, Feature
from controller.slices.shares import describe_shares
from dra_driver.kube.client import Json
from dra_driver.models.gpu_node import DeviceSharing, GpuNodeStatus
from dra_driver.names import DRIVER_NAME
from dra_driver.removal.marks import PART_OF, PART_OF_LABEL

_MAX_DEVICES = 128
# Kubernetes enforces this from 1.35. Keeping to it earlier means an upgrade invalidates nothing.
_MAX_DEVICES_WITH_TAINTS = 64
_MAX_NAME_LENGTH = 253


@dataclass(frozen=True, kw_only=True)
class Slice:
    """A slice as it should be, in no API version and of no generation."""

    name: str
    node_name: str
    node_uid: str
    slice_count: int
    devices: tuple[Json, ...]
    counter_sets: tuple[Json, ...] = ()

    @property
    def features(self) -> frozenset[Feature]:
        fields = {field for device in self.devices for field in device}
        used = {feature for feature, field in DEVICE_FIELDS.items() if field in fields}
        return frozenset(used | {Feature.COUNTERS} if self.counter_sets else used)

    @cached_property
    def digest(self) -> str:
        content = [self.node_uid, self.slice_count, self.devices, self.counter_sets]
        text = json.dumps(content, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def to_json(self, api_version: str, generation: int) -> Json:
        nested = api_version.endswith("/v1beta1")
        owner = {"apiVersion": "v1", "kind": "Node", "name": self.node_name, "uid": self.node_uid}
        content = {
            "devices": [_nest(device) if nested else device for device in self.devices],
            "sharedCounters": list(self.counter_sets),
        }
        return {
            "apiVersion": api_version,
            "kind": "ResourceSlice",
            "metadata": {
                "name": self.name,
                "labels": {PART_OF_LABEL: PART_OF},
                "ownerReferences": [owner | {"controller": True}],
            },
            "spec": {
                "driver": DRIVER_NAME,
                "nodeName": self.node_name,
                "pool": {
                    "name": self.node_name,
                    "generation": generation,
                    "resourceSliceCount": self.slice_count,
                },
                **{key: value for key, value in content.items() if value},
            },
        }


def plan_pool(
    node_name: str,
    node_uid: str,
    status: GpuNodeStatus,
    *,
    use_taints: bool,
    sharing: Mapping[str, DeviceSharing] | None = None,
    withheld: Set[str] = frozenset(),
) -> tuple[Slice, ...]:
    """A faulty device is tainted, or else left out. A node with no device has no slice."""
    devices = []
    # NVML's order can change across boots; sorting avoids a needless update. Length first
    # puts gpu-2 before gpu-10, and the scheduler takes the first device that fits.
    for device in sorted(
        status.inventory.devices.values(), key=lambda it: (len(it.gpu.name), it.name)
    ):
        faults = [fault for fault in status.faults if fault.affects(device)]
        if device.name in withheld or (faults and not use_taints):
            continue
        if sharing and (shared := sharing.get(device.name)):
            devices += describe_shares(device, status.inventory, faults, shared)
        else:
            devices.append(describe_device(device, status.inventory, faults))
    size = _MAX_DEVICES_WITH_TAINTS if any("taints" in it for it in devices) else _MAX_DEVICES
    groups = [tuple(devices[start : start + size]) for start in range(0, len(devices), size)]
    return tuple(
        Slice(
            name=slice_name(node_name, index),
            node_name=node_name,
            node_uid=node_uid,
            slice_count=len(groups),
            devices=group,
        )
        for index, group in enumerate(groups)
    )


def slice_name(node_name: str, index: int) -> str:
    """Fixed, so that a create that is sent twice cannot publish a device twice."""
    suffix = f"-{DRIVER_NAME}-{index}"
    if len(node_name + suffix) > _MAX_NAME_LENGTH:
        suffix = "-" + hashlib.sha256(node_name.encode()).hexdigest()[:16] + suffix
    return node_name[: _MAX_NAME_LENGTH - len(suffix)].rstrip(".-") + suffix


def _nest(device: Json) -> Json:
    return {"name": device["name"], "basic": {k: v for k, v in device.items() if k != "name"}}
