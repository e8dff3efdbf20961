"""The little that is remembered of a slice in the API server."""

from dataclasses import dataclass

from controller.slices.features import Feature
from controller.slices.pool import Slice
from dra_driver.kube.client import Json
from dra_driver.names import PLACEHOLDER
from dra_driver.removal.marks import PART_OF, PART_OF_LABEL

_PLAIN_FIELDS = ("attributes", "capacity", "allowMultipleAllocations", "consumesCounters")


@dataclass(frozen=True, kw_only=True, slots=True)
class StoredSlice:
    name: str
    uid: str
    resource_version: str
    node_name: str
    pool_name: str
    generation: int
    digest: str  # comparable with Slice.digest
    features: frozenset[Feature]
    untainted_devices: int
    ours: bool  # not written by another driver of the same name, such as NVIDIA's


def read_slice(item: Json) -> StoredSlice | None:
    """Takes any API version. None for a slice that belongs to no one node."""
    metadata, spec = item["metadata"], item["spec"]
    if not spec.get("nodeName"):
        return None
    owners = [it["uid"] for it in metadata.get("ownerReferences", ()) if it["kind"] == "Node"]
    content = Slice(
        name=metadata["name"],
        node_name=spec["nodeName"],
        node_uid="".join(owners),
        slice_count=spec["pool"]["resourceSliceCount"],
        devices=tuple(_read_device(device) for device in spec.get("devices") or ()),
        counter_sets=tuple(spec.get("sharedCounters") or ()),
    )
    return StoredSlice(
        name=content.name,
        uid=metadata["uid"],
        resource_version=metadata["resourceVersion"],
        node_name=content.node_name,
        pool_name=spec["pool"]["name"],
        generation=spec["pool"]["generation"],
        digest=content.digest,
        features=content.features,
        untainted_devices=sum(
            "taints" not in it and not it["name"].startswith(PLACEHOLDER) for it in content.devices
        ),
        ours=metadata.get("labels", {}).get(PART_OF_LABEL) == PART_OF,
    )


def _read_device(device: Json) -> Json:
    """Only the fields that we write: a server may add defaults, as it does a taint's time."""
    fields = device.get("basic") or device
    taints = [
        {key: taint[key] for key in ("key", "value", "effect") if taint.get(key)}
        for taint in fields.get("taints") or ()
    ]
    kept = {
        "name": device["name"],
        "taints": taints,
        **{key: fields.get(key) for key in _PLAIN_FIELDS},
    }
    return {key: value for key, value in kept.items() if value}
