"""What is wrong between a pod and its claims, wherever it might run."""

import json
from collections.abc import Iterator

from dra_driver.documents.reader import Document, read_bytes
from dra_driver.documents.reasons import FileError
from dra_driver.documents.remarks import suggestion
from dra_driver.inspection.cluster.claims import is_allocated
from dra_driver.inspection.cluster.pods import ClaimEntry
from dra_driver.inspection.cluster.taints import Json
from dra_driver.inspection.explain.case import Case
from dra_driver.inspection.explain.view import Finding, finding
from dra_driver.inspection.reasons import InspectionReason as Reason
from dra_driver.kube.resource_api import GROUP
from dra_driver.validation.report import check_documents

_OF_REQUESTS = ("spec.devices.requests", "spec.devices.constraints")

NO_CLAIM = finding(
    Reason.NO_CLAIM,
    "the pod has no spec.resourceClaims",
    "name a ResourceClaim or a template there, and that entry in a container's resources.claims",
)


def absent_claims(case: Case) -> Iterator[Finding]:
    for entry in case.pod.entries if case.claims is not None else ():
        claim = (case.claims or {}).get(entry.claim or "")
        if claim is None:
            yield _missing_claim(entry, case) if entry.claim else _unmade_claim(entry, case)
        elif claim["metadata"].get("deletionTimestamp") and not case.pod.node:
            users = (claim.get("status") or {}).get("reservedFor") or ()
            yield finding(
                Reason.CLAIM_DELETED,
                f"claim {entry.claim} is being deleted, and takes no new pod",
                "create it again once the pods that use it have ended and it is gone",
                (f"used by {user['name']}" for user in users if is_allocated(claim)),
            )


def unused_claims(case: Case) -> Iterator[Finding]:
    for entry in case.pod.entries:
        if not entry.is_used:
            yield finding(
                Reason.CLAIM_UNUSED,
                f"no container names the entry {entry.name} of spec.resourceClaims, so none sees "
                "its GPU",
                f"give the container `resources: {{claims: [{{name: {entry.name}}}]}}`, and "
                "create the pod again",
            )


def likely_mistakes(case: Case, *, with_requests: bool = True) -> Iterator[Finding]:
    """What `validate` says of the live objects. It needs no right outside the namespace."""
    entries = [{"name": it.name, "resourceClaimName": it.claim} for it in case.pod.entries]
    spec = case.pod.spec | {"resourceClaims": [each for each in entries if each["name"]]}
    try:
        documents = [*_as_documents("v1", "Pod", case.pod.name, spec)]
        for claim in case.own_claims:
            requests = claim["spec"]["devices"].get("requests") or ()
            version = "v1beta1" if any("deviceClassName" in each for each in requests) else "v1"
            name = claim["metadata"]["name"]
            documents += _as_documents(f"{GROUP}/{version}", "ResourceClaim", name, claim["spec"])
    except FileError:
        return  # a config that is too deep to read, which the plugin reports
    # The cluster itself has been asked about classes and claims.
    settled = ("spec.resourceClaims", *(() if with_requests else _OF_REQUESTS))
    remarks = [
        f"{remark.source}: {remark.field} {remark.text}"
        for remark in check_documents(documents).remarks
        if not remark.field.startswith(settled) and not remark.field.endswith("deviceClassName")
    ]
    if remarks:
        yield finding(
            Reason.LIKELY_MISTAKE,
            "`gpu-dra validate` objects to the manifests",
            "correct them; a claim cannot be edited, so delete and create it again",
            remarks,
        )


def _as_documents(api_version: str, kind: str, name: str, spec: Json) -> Iterator[Document]:
    manifest = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}
    return read_bytes(json.dumps(manifest).encode(), f"{kind} {name}")


def _missing_claim(entry: ClaimEntry, case: Case) -> Finding:
    text = f"the namespace {case.pod.namespace} has no ResourceClaim {entry.claim}"
    if entry.template:
        remedy = "it was deleted after it was made for this pod, so create the pod again"
    elif entry.claim in (case.templates or ()):
        remedy = "that is the name of a template, so write resourceClaimTemplateName in the pod"
    else:
        text += suggestion(entry.claim, case.claims or ())
        remedy = "create it there, or correct the pod's resourceClaimName"
    return finding(Reason.CLAIM_MISSING, text, remedy)


def _unmade_claim(entry: ClaimEntry, case: Case) -> Finding:
    if case.templates is None or entry.template in case.templates:
        refusals = [
            it.message for it in case.warnings if it.reason == "FailedResourceClaimCreation"
        ]
        return finding(
            Reason.CLAIM_NOT_MADE,
            f"no claim has been made from the template {entry.template} yet",
            "remove that obstacle, and Kubernetes tries again"
            if refusals
            else "if this lasts, check kube-controller-manager, which makes it",
            refusals[-1:],
        )
    text = f"the namespace {case.pod.namespace} has no ResourceClaimTemplate {entry.template}"
    if entry.template in (case.claims or ()):
        remedy = "that is the name of a claim, so write resourceClaimName in the pod"
    else:
        text += suggestion(entry.template, case.templates)
        remedy = "create it there, or correct the pod's resourceClaimTemplateName"
    return finding(Reason.TEMPLATE_MISSING, text, remedy)
