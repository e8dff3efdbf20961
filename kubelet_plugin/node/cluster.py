"""The plugin's watches. Each is held to this one node by a selector."""

from collections.abc import Callable
from typing import Any

from dra_driver import names
from dra_driver.kube.client import Json, KubeClient
from dra_driver.kube.errors import Unavailable
from dra_driver.kube.informer import Informer
from dra_driver.kube.resources import DEPLOYMENTS, GPU_NODES, NODES, PODS
from dra_driver.models.gpu_node import DeviceSharing
from kubelet_plugin.node.pods import PodView, trim_pod
from kubelet_plugin.node.view import NodeView


class ClusterView:
    def __init__(
        self,
        client: KubeClient,
        node_name: str,
        namespace: str,
        *,
        on_node_change: Callable[..., None],
        on_daemon_gone: Callable[[], None],
    ) -> None:
        self._client, self._name = client, node_name
        named = f"metadata.name={node_name}"
        self._nodes = Informer(client, NODES, NodeView.from_api, on_node_change, fields=named)
        self._gpu_nodes = Informer(client, GPU_NODES, dict, on_node_change, fields=named)
        self._pods = Informer(
            client, PODS, lambda pod: trim_pod(pod, namespace), fields=f"spec.nodeName={node_name}"
        )
        self._deployments = Informer(
            client,
            DEPLOYMENTS,
            _live_daemon_id,
            lambda key, old, new: None if new else on_daemon_gone(),
            namespace=namespace,
            labels=f"{names.NODE_LABEL}={names.node_label_value(node_name)}",
        )
        self._all: list[Informer[Any]] = [
            self._nodes,
            self._gpu_nodes,
            self._pods,
            self._deployments,
        ]

    def start(self) -> None:
        for informer in self._all:
            informer.start()

    def stop(self) -> None:
        for informer in self._all:
            informer.stop()

    def node(self, wait_seconds: float = 0) -> NodeView | None:
        self._nodes.synced.wait(wait_seconds)
        return self._nodes.get(self._name)

    @property
    def node_is_missing(self) -> bool:
        return self._nodes.synced.is_set() and self.node() is None

    def gpu_node(self) -> Json | None:
        return self._gpu_nodes.get(self._name)

    def sharing(self) -> dict[str, DeviceSharing]:
        self._gpu_nodes.synced.wait(5)
        entries = (self.gpu_node() or {}).get("status", {}).get("sharing", ())
        return {entry["device"]: DeviceSharing.model_validate(entry) for entry in entries}

    def pods(self) -> list[PodView]:
        return list(self._pods.items().values())

    def all_pods(self, wait_seconds: float) -> list[PodView]:
        """For a decision that a missing pod would falsify."""
        if not self._pods.synced.wait(wait_seconds):
            raise Unavailable("the API server has not listed this node's pods")
        return self.pods()

    def deployed_daemons(self) -> list[str]:
        self._deployments.synced.wait(2)
        return list(self._deployments.items().values())

    def delete_failed_daemon_pods(self) -> None:
        """A ReplicaSet replaces a pod that a kubelet evicted or rejected, but keeps the old one."""
        for pod in self.pods():
            if pod.failed_daemon:
                self._client.delete(PODS, pod.subject.name, pod.subject.namespace)


def _live_daemon_id(deployment: Json) -> str | None:
    metadata = deployment["metadata"]
    if "deletionTimestamp" in metadata or deployment["spec"].get("replicas") == 0:
        return None
    daemon_id: str | None = metadata["labels"].get(names.DAEMON_LABEL)
    return daemon_id
