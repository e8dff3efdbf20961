"""The fields of Nodes, GpuNodes and pods that matter. A change to any other wakes nothing."""

import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import ValidationError

from dra_driver.kube.client import Json
from dra_driver.models.gpu_node import ControllerStatus, GpuNodeStatus

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class NodeRecord:
    uid: str
    labels: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class GpuNodeRecord:
    uid: str
    resource_version: str
    node_uid: str | None  # of the Node that it was written for
    status: GpuNodeStatus
    ours: ControllerStatus


@dataclass(frozen=True, slots=True)
class PodRecord:
    uid: str
    node_name: str
    ready: bool


def read_node(item: Json) -> NodeRecord:
    # Thousands of nodes have nearly the same labels.
    labels = item["metadata"].get("labels") or {}
    shared = {sys.intern(key): sys.intern(value) for key, value in labels.items()}
    return NodeRecord(item["metadata"]["uid"], shared)


def read_gpu_node(item: Json) -> GpuNodeRecord:
    metadata = item["metadata"]
    try:
        status = GpuNodeStatus.model_validate(item.get("status") or {})
        ours = ControllerStatus.model_validate(item.get("status") or {})
    except ValidationError as error:
        # Raising would stop the informer for every node.
        log.warning("cannot read the GpuNode: %s", error, extra={"node": metadata["name"]})
        status, ours = GpuNodeStatus(), ControllerStatus()
    owners = (it["uid"] for it in metadata.get("ownerReferences", ()) if it["kind"] == "Node")
    version = metadata["resourceVersion"]
    return GpuNodeRecord(metadata["uid"], version, next(owners, None), status, ours)


def read_pod(item: Json) -> PodRecord:
    conditions = item.get("status", {}).get("conditions") or ()
    ready = any(it["type"] == "Ready" and it["status"] == "True" for it in conditions)
    return PodRecord(
        uid=item["metadata"]["uid"],
        node_name=item["spec"].get("nodeName", ""),
        ready=ready and not item["metadata"].get("deletionTimestamp"),
    )
