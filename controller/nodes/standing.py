"""Whether a node's devices may be on offer."""

from dataclasses import dataclass
from enum import Enum

from controller.nodes.records import GpuNodeRecord, NodeRecord, PodRecord


class Standing(Enum):
    """A value is what the log says."""

    SERVING = "the plugin is serving"
    SILENT = "the plugin's pod is not Ready"
    UNREADY = "the plugin reports that the node is not ready"
    GONE = "the Node or its GpuNode is gone"


@dataclass(frozen=True)
class NodeFacts:
    name: str
    node: NodeRecord | None
    gpu_node: GpuNodeRecord | None
    pod: PodRecord | None  # the one of the name that the GpuNode gives

    @property
    def writer(self) -> PodRecord | None:
        """The very pod that wrote the GpuNode. A successor does not vouch for an old report."""
        named = self.gpu_node.status.plugin_pod if self.gpu_node else None
        return self.pod if named and self.pod and self.pod.uid == named.uid else None

    @property
    def standing(self) -> Standing:
        if self.node is None or self.gpu_node is None:
            return Standing.GONE
        # A spot node can return under its old name, with other GPUs.
        if self.gpu_node.node_uid not in (None, self.node.uid):
            return Standing.GONE
        if not self.gpu_node.status.ready:
            return Standing.UNREADY
        if self.gpu_node.status.plugin_pod is None or (self.writer and self.writer.ready):
            return Standing.SERVING
        return Standing.SILENT
