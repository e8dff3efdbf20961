"""The schemas of ResourceClaim, ResourceClaimTemplate and DeviceClass."""

from collections.abc import Iterator

from dra_driver.documents.reader import Document
from dra_driver.documents.remarks import Remark, likely_spelling, suggestion
from dra_driver.documents.tree import Node
from dra_driver.validation.api import devices, names
from dra_driver.validation.api.rules import (
    Rule,
    anything,
    list_of,
    map_of,
    must_be,
    record,
    string,
)

GROUP = "resource.k8s.io"
KINDS = ("ResourceClaim", "ResourceClaimTemplate", "DeviceClass")
API_VERSIONS = tuple(f"{GROUP}/{version}" for version in ("v1", "v1beta2", "v1beta1"))

_OTHER_METADATA = (
    *("uid", "resourceVersion", "generation", "selfLink", "creationTimestamp"),
    *("deletionTimestamp", "deletionGracePeriodSeconds"),
    *("ownerReferences", "finalizers", "managedFields"),
)
_METADATA: dict[str, Rule] = {
    "name": names.object_name(required=False),
    "generateName": string,
    "namespace": names.short_name(required=False),
    "labels": map_of(names.label_value),
    "annotations": map_of(string),
    **dict.fromkeys(_OTHER_METADATA, anything),
}
_CLASS_SPEC: dict[str, Rule] = {
    "selectors": devices.selectors,
    "config": list_of(
        record({"opaque": devices.opaque}, misplaced=devices.IN_OPAQUE), most=devices.MOST_ENTRIES
    ),
    "extendedResourceName": names.extended_resource,
}


def intended_kind(document: Document) -> str | None:
    """One of KINDS, also if the kind or the group is misspelt, which must not pass as foreign."""
    group = document.api_version.rpartition("/")[0]
    if group and not likely_spelling(group, [GROUP], cutoff=0.85):
        return None
    return likely_spelling(document.kind, KINDS, cutoff=0.85)


def check_type(document: Document, kind: str) -> Iterator[Remark]:
    if document.kind != kind:
        yield must_be(document.root["kind"], f"a kind of {GROUP}{suggestion(kind, [kind])}")
    if document.api_version not in API_VERSIONS:
        yield must_be(document.root["apiVersion"], f"{API_VERSIONS[0]}, v1beta2 or v1beta1")


def check_object(document: Document) -> Iterator[Remark]:
    """For a document that passes `check_type`."""
    in_devices = dict.fromkeys(("requests", "constraints", "config"), "it belongs under devices")
    section = devices.devices_section(document.api_version.rpartition("/")[2])
    claim_spec = record({"devices": section}, misplaced=in_devices | {"spec": "move devices up"})
    fields: dict[str, Rule] = {
        "apiVersion": anything,
        "kind": anything,
        "metadata": record(_METADATA, _named, required=True),
    }
    if document.kind == "DeviceClass":
        fields["spec"] = record(_CLASS_SPEC)
    elif document.kind == "ResourceClaim":
        fields |= {"spec": claim_spec, "status": anything}
    else:
        fields["spec"] = record(
            {"metadata": record(_METADATA), "spec": claim_spec},
            misplaced={"devices": "in a template it belongs under spec.spec"},
        )
    yield from record(fields)(document.root)


def _named(metadata: Node) -> Iterator[Remark]:
    if metadata["name"].value in (None, "") and not metadata["generateName"].value:
        yield must_be(metadata["name"], "the object's name")
