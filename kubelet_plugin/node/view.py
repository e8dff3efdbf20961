"""What the plugin keeps of its Node."""

from dataclasses import dataclass

from dra_driver.kube.client import Json
from dra_driver.models.quantity import parse_quantity


@dataclass(frozen=True)
class NodeView:
    name: str
    uid: str
    no_schedule_taints: tuple[str, ...] = ()
    device_plugin_resources: tuple[str, ...] = ()

    @classmethod
    def from_api(cls, node: Json) -> "NodeView":
        taints = node.get("spec", {}).get("taints") or ()
        allocatable = node.get("status", {}).get("allocatable") or {}
        return cls(
            node["metadata"]["name"],
            node["metadata"]["uid"],
            tuple(sorted({taint["key"] for taint in taints if taint["effect"] == "NoSchedule"})),
            tuple(
                name
                for name, amount in sorted(allocatable.items())
                if name.partition(".shared")[0] == "nvidia.com/gpu"
                or name.startswith("nvidia.com/mig-")
                if parse_quantity(amount) > 0
            ),
        )

    @property
    def as_owner(self) -> list[Json]:
        return [{"apiVersion": "v1", "kind": "Node", "name": self.name, "uid": self.uid}]
