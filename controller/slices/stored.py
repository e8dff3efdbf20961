"""The little that is remembered of a slice in the API server."""

from dataclasses import dataclass

from controller.slices.pool import Slice
from dra_driver.kube.client import Json
from dra_driver.removal.marks import PART_OF, PART_OF_LABEL


@dataclass(frozen=True, kw_only=True, slots=True)
class StoredSlice:
    name: str
    uid: str
    resource_version: str
    node_name: str
    pool_name: str
    generation: int
    digest: str  # comparable with Slice.digest
    has_taints: bool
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
    )
    return StoredSlice(
        name=content.name,
        uid=metadata["uid"],
        resource_version=metadata["resourceVersion"],
        node_name=content.node_name,
        pool_name=spec["pool"]["name"],
        generation=spec["pool"]["generation"],
        digest=content.digest,
        has_taints=content.has_taints,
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
        "attributes": fields.get("attributes"),
        "capacity": fields.get("capacity"),
        "taints": taints,
    }
    return {key: value for key, value in kept.items() if value}
