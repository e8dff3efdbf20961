"""The ResourceSlices that one node should have."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

from controller.sharing.decision import Decision
from controller.slices.devices import describe_device
from controller.slices.features import DEVICE_FIELDS, Feature
from controller.slices.partitions import SliceContent, pack, plan_partitions
from controller.slices.placeholder import PLACEHOLDERS, is_any_size, with_placeholders
from controller.slices.shares import describe_shares
from dra_driver.kube.client import Json
from dra_driver.models.gpu_node import GpuNodeStatus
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
        text = json.dumps(content, sort_keys=True, check_circular=False)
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
    decision: Decision | None = None,
    counters_apart: bool = False,
) -> tuple[Slice, ...]:
    """A faulty device is tainted, or else left out. A node with no device has no slice."""
    decision, inventory = decision or Decision(), status.inventory
    devices: list[Json] = []
    carvable = []
    # NVML's order can change across boots; sorting avoids a needless update. Length first
    # puts gpu-2 before gpu-10, and the scheduler takes the first device that fits.
    for gpu in sorted(inventory.gpus, key=lambda it: (len(it.name), it.name)):
        existing = [it for it in gpu.devices if not (it.mig and it.mig.carved)]
        if gpu.name in decision.carvable:
            allocated = decision.allocated_whole
            parts = plan_partitions(gpu, status.faults, use_taints=use_taints, allocated=allocated)
            assert parts is not None
            offers = [
                describe_device(it.device, inventory, it.faults)
                | {"consumesCounters": [it.consumes]}
                for it in parts.offers
            ]
            carvable.append((parts.counter_set, offers))
            existing = list(parts.static)
        for device in sorted(existing, key=lambda it: it.name):
            faults = [fault for fault in status.faults if fault.affects(device)]
            if device.name in decision.withheld or (faults and not use_taints):
                continue
            if shared := decision.sharing.get(device.name):
                devices += describe_shares(device, inventory, faults, shared)
            else:
                devices.append(describe_device(device, inventory, faults))
    contents = _split(devices, decision) + pack(carvable, counters_apart=counters_apart)
    return tuple(
        Slice(
            name=slice_name(node_name, index),
            node_name=node_name,
            node_uid=node_uid,
            slice_count=len(contents),
            devices=content.devices,
            counter_sets=content.counter_sets,
        )
        for index, content in enumerate(contents)
    )


def _split(devices: list[Json], decision: Decision) -> list[SliceContent]:
    # A claim that names no size gets a whole GPU before it takes all of a shared one.
    devices = sorted(devices, key=is_any_size)
    size = _MAX_DEVICES_WITH_TAINTS if any("taints" in it for it in devices) else _MAX_DEVICES
    size -= PLACEHOLDERS if decision.needs_placeholder else 0
    groups = [tuple(devices[start : start + size]) for start in range(0, len(devices), size)]
    if decision.needs_placeholder:
        groups = [with_placeholders(group, index) for index, group in enumerate(groups)]
    return [SliceContent(group) for group in groups]


def slice_name(node_name: str, index: int) -> str:
    """Fixed, so that a create that is sent twice cannot publish a device twice."""
    suffix = f"-{DRIVER_NAME}-{index}"
    if len(node_name + suffix) > _MAX_NAME_LENGTH:
        suffix = "-" + hashlib.sha256(node_name.encode()).hexdigest()[:16] + suffix
    return node_name[: _MAX_NAME_LENGTH - len(suffix)].rstrip(".-") + suffix


def _nest(device: Json) -> Json:
    return {"name": device["name"], "basic": {k: v for k, v in device.items() if k != "name"}}
