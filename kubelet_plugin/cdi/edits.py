"""CDI's containerEdits, with only the fields of version 0.5.0."""

from dataclasses import dataclass
from typing import Any

from dra_driver.driver_root.kernel import DeviceNode

__all__ = ["DeviceNode", "Edits", "Hook", "Mount"]


@dataclass(frozen=True)
class Mount:
    host_path: str
    container_path: str
    options: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "hostPath": self.host_path,
            "containerPath": self.container_path,
            "options": list(self.options),
        }


@dataclass(frozen=True)
class Hook:
    path: str
    args: tuple[str, ...]  # the first is the program's name
    hook_name: str = "createContainer"

    def to_json(self) -> dict[str, Any]:
        return {"hookName": self.hook_name, "path": self.path, "args": list(self.args)}


@dataclass(frozen=True)
class Edits:
    env: tuple[str, ...] = ()
    device_nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    hooks: tuple[Hook, ...] = ()

    def __add__(self, other: "Edits") -> "Edits":
        """Both, each variable and path once. As in the runtime, the later one wins."""
        return Edits(
            tuple({entry.partition("=")[0]: entry for entry in self.env + other.env}.values()),
            tuple({node.path: node for node in self.device_nodes + other.device_nodes}.values()),
            tuple({mount.container_path: mount for mount in self.mounts + other.mounts}.values()),
            tuple(dict.fromkeys(self.hooks + other.hooks)),
        )

    def to_json(self) -> dict[str, Any]:
        fields = {
            "env": list(self.env),
            "deviceNodes": [_node_to_json(node) for node in self.device_nodes],
            "mounts": [mount.to_json() for mount in self.mounts],
            "hooks": [hook.to_json() for hook in self.hooks],
        }
        return {name: values for name, values in fields.items() if values}


def _node_to_json(node: DeviceNode) -> dict[str, Any]:
    # Given the type and numbers, the runtime makes the node itself, and needs none on the host.
    fields = {
        "path": node.path,
        "type": "c",
        "major": node.major,
        "minor": node.minor,
        "fileMode": 0o666,
    }
    return fields | {"hostPath": node.host_path} if node.host_path else fields
