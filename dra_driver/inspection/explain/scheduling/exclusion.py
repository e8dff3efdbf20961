"""Why a pod may not run on a node, whatever its devices."""

from dra_driver.inspection.cluster.taints import Taint
from dra_driver.inspection.explain.case import Case

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def exclusion(case: Case, node: str) -> tuple[str, str] | None:
    """The cause, which reads on from "but", and the fix."""
    for holding in case.holdings:
        if (held_on := holding.allocation.pool) != node:
            return (
                f"claim {holding.claim.name} is allocated on {held_on} already",
                "a pod must run where its claims are: give it a claim of its own, from a template",
            )
    marks, spec = (case.marks or {}).get(node), case.pod.spec
    if marks is None:
        return None
    for key, value in (spec.get("nodeSelector") or {}).items():
        if marks.labels.get(key) != value:
            return (
                f"the pod's nodeSelector needs the label {key}={value}",
                "correct the nodeSelector, or label the node",
            )
    affinity = ((spec.get("affinity") or {}).get("nodeAffinity") or {}).get(_REQUIRED)
    if affinity and not marks.is_selected_by(affinity):
        return "the pod's node affinity leads elsewhere", "correct the affinity, or label the node"
    for taint in marks.taints:
        if not taint.is_tolerated(spec.get("tolerations") or ()):
            return f"the pod does not tolerate the taint {taint}", _remedy(taint)
    return None


def _remedy(taint: Taint) -> str:
    if taint.key == "node.kubernetes.io/unschedulable":
        return "the node is cordoned; `kubectl uncordon` it"
    if taint.key.startswith("node.kubernetes.io/"):
        return "the node is unwell; see `kubectl describe node`"
    return f"give the pod `tolerations: [{{key: {taint.key}, operator: Exists}}]`"
