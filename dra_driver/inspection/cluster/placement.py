"""What of a Node decides whether a pod may run there."""

from collections.abc import Iterator
from dataclasses import dataclass

from dra_driver.inspection.cluster.taints import Json, Taint, read_taints

_CORDON = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")


@dataclass(frozen=True, kw_only=True)
class NodeMarks:
    name: str
    labels: dict[str, str]
    taints: tuple[Taint, ...]

    def is_selected_by(self, selector: Json) -> bool:
        """`selector` has nodeSelectorTerms."""
        return any(map(self._meets, selector.get("nodeSelectorTerms") or ()))

    def _meets(self, term: Json) -> bool:
        fields = {"metadata.name": self.name}
        results = [_holds(each, self.labels) for each in term.get("matchExpressions") or ()]
        results += [_holds(each, fields) for each in term.get("matchFields") or ()]
        return bool(results) and all(results)


def read_marks(items: Iterator[Json]) -> dict[str, NodeMarks]:
    marks = {}
    for item in items:
        name, spec = item["metadata"]["name"], item.get("spec") or {}
        taints = (*read_taints(spec), *([_CORDON] if spec.get("unschedulable") else []))
        labels = item["metadata"].get("labels") or {}
        marks[name] = NodeMarks(name=name, labels=labels, taints=tuple(dict.fromkeys(taints)))
    return marks


def _holds(requirement: Json, labels: dict[str, str]) -> bool:
    value, operator = labels.get(requirement["key"]), str(requirement["operator"])
    values: list[str] = requirement.get("values") or []
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    try:
        difference = int(value or "") - int(values[0])
    except ValueError:
        return False
    return difference > 0 if operator == "Gt" else difference < 0
