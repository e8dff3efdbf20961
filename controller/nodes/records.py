"""The fields of Nodes, GpuNodes and pods that matter. A change to any other wakes nothing."""

import logging
from dataclasses import dataclass

from pydantic import ValidationError

from dra_driver.kube.client import Json
from dra_driver.models.gpu_node import GpuNodeStatus

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class NodeRecord:
    uid: str


@dataclass(frozen=True, slots=True)
class GpuNodeRecord:
    uid: str
    resource_version: str
    node_uid: str | None  # of the Node that it was written for
    status: GpuNodeStatus


@dataclass(frozen=True, slots=True)
class PodRecord:
    uid: str
    node_name: str
    ready: bool


def read_node(item: Json) -> NodeRecord:
    return NodeRecord(item["metadata"]["uid"])


def read_gpu_node(item: Json) -> GpuNodeRecord:
    metadata = item["metadata"]
    try:
        status = GpuNodeStatus.model_validate(item.get("status") or {})
    except ValidationError as error:
        # Raising would stop the informer for every node.
        log.warning("cannot read the GpuNode: %s", error, extra={"node": metadata["name"]})
        status = GpuNodeStatus()
    owners = (it["uid"] for it in metadata.get("ownerReferences", ()) if it["kind"] == "Node")
    return GpuNodeRecord(metadata["uid"], metadata["resourceVersion"], next(owners, None), status)


def read_pod(item: Json) -> PodRecord:
    conditions = item.get("status", {}).get("conditions") or ()
    ready = any(it["type"] == "Ready" and it["status"] == "True" for it in conditions)
    return PodRecord(
        uid=item["metadata"]["uid"],
        node_name=item["spec"].get("nodeName", ""),
        ready=ready and not item["metadata"].get("deletionTimestamp"),
    )
