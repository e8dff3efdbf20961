"""The controller's copy of the cluster, by node."""

from collections.abc import Callable
from typing import Any, TypeVar

from controller.nodes.records import PodRecord, read_gpu_node, read_node, read_pod
from controller.nodes.standing import NodeFacts
from controller.sharing.holdings import Holding, HoldingIndex, read_holdings
from controller.sharing.policies import CONFIG_MAP, Policies, read_policies
from controller.slices.stored import StoredSlice, read_slice
from dra_driver.kube.client import Json, KubeClient
from dra_driver.kube.informer import Informer
from dra_driver.kube.resource_api import ResourceApi
from dra_driver.kube.resources import GPU_NODES, NODE_METADATA, NODES, PODS, Resource
from dra_driver.names import COMPONENT_LABEL, DRIVER_NAME, PLUGIN_COMPONENT

T = TypeVar("T")
_CONFIG_MAPS = Resource("v1", "configmaps")


class ClusterView:
    """The callbacks get the name of a node that may need work, on an informer's thread.

    `on_routine` is for what can wait behind that: the echo of a write, or a change to all nodes.
    """

    def __init__(
        self,
        client: KubeClient,
        api: ResourceApi,
        namespace: str,
        on_change: Callable[[str], None],
        on_routine: Callable[[str], None],
    ) -> None:
        self._client, self._api, self._namespace = client, api, namespace
        self._on_change, self._on_routine = on_change, on_routine
        self._holdings = HoldingIndex()
        self._slices_by_node: dict[str, frozenset[StoredSlice]] = {}
        self._gpu_nodes = Informer(client, GPU_NODES, read_gpu_node, self._named_changed)
        self._nodes = Informer(client, NODE_METADATA, read_node, self._named_changed)
        self._pods = Informer(
            client,
            PODS,
            read_pod,
            self._pod_changed,
            namespace=namespace,
            labels=f"{COMPONENT_LABEL}={PLUGIN_COMPONENT}",
        )
        self._slices = Informer(
            client,
            self._served_slices,
            read_slice,
            self._slice_changed,
            fields=f"spec.driver={DRIVER_NAME}",
        )
        self._claims = Informer(client, self._served_claims, read_holdings, self._claim_changed)
        self._policies = Informer(
            client,
            _CONFIG_MAPS,
            read_policies,
            self._policies_changed,
            namespace=namespace,
            fields=f"metadata.name={CONFIG_MAP}",
        )
        self._informers: tuple[Informer[Any], ...] = (
            *(self._gpu_nodes, self._nodes, self._pods),
            *(self._slices, self._claims, self._policies),
        )

    def start(self) -> None:
        for informer in self._informers:
            informer.start()

    def stop(self) -> None:
        for informer in self._informers:
            informer.stop()

    def follow_api_version(self) -> None:
        self._slices.relist()
        self._claims.relist()

    def is_synced(self) -> bool:
        return all(informer.synced.is_set() for informer in self._informers)

    def is_current(self) -> bool:
        return all(informer.connected for informer in self._informers)

    def node_names(self) -> set[str]:
        return self._gpu_nodes.items().keys() | self._slices_by_node.copy().keys()

    def count_offered(self) -> int:
        return sum(it.untainted_devices for it in self._slices.items().values() if it.ours)

    def count_faulty(self) -> int:
        nodes = self._gpu_nodes.items().values()
        return sum(len({fault.uuid for fault in it.status.faults}) for it in nodes)

    def policies(self) -> Policies:
        return self._policies.get(f"{self._namespace}/{CONFIG_MAP}") or Policies()

    def holdings(self, node_name: str) -> frozenset[Holding]:
        return self._holdings.of(node_name)

    def facts(self, node_name: str) -> NodeFacts:
        gpu_node = self._gpu_nodes.get(node_name)
        named = gpu_node.status.plugin_pod if gpu_node else None
        pod = self._pods.get(f"{self._namespace}/{named.name}") if named else None
        return NodeFacts(node_name, self._nodes.get(node_name), gpu_node, pod)

    def slices(self, node_name: str) -> frozenset[StoredSlice]:
        return self._slices_by_node.get(node_name, frozenset())

    def fetch_facts(self, node_name: str) -> NodeFacts:
        """From the server. An error is raised, and never taken to mean that an object is gone."""
        node = self._fetch(NODES, read_node, node_name)
        gpu_node = self._fetch(GPU_NODES, read_gpu_node, node_name)
        named = gpu_node.status.plugin_pod if gpu_node else None
        pod = self._fetch(PODS, read_pod, named.name, self._namespace) if named else None
        return NodeFacts(node_name, node, gpu_node, pod)

    def fetch_slices(self, node_name: str) -> frozenset[StoredSlice]:
        fields = f"spec.driver={DRIVER_NAME},spec.nodeName={node_name}"
        items = self._client.list(self._api.slices(), fields=fields)
        return frozenset(filter(None, map(read_slice, items)))

    def _fetch(
        self, resource: Resource, read: Callable[[Json], T], name: str, namespace: str | None = None
    ) -> T | None:
        item = self._client.find(resource, name, namespace)
        return None if item is None else read(item)

    def _served_slices(self) -> Resource:
        self._api.refresh()
        return self._api.slices()

    def _served_claims(self) -> Resource:
        self._api.refresh()
        return self._api.claims()

    def _claim_changed(
        self, key: str, old: frozenset[Holding] | None, new: frozenset[Holding] | None
    ) -> None:
        for node_name in self._holdings.update(old, new):
            self._on_change(node_name)

    def _policies_changed(self, key: str, old: object, new: object) -> None:
        for node_name in self._gpu_nodes.items():
            self._on_routine(node_name)

    def _named_changed(self, name: str, old: object, new: object) -> None:
        self._on_change(name)

    def _pod_changed(self, key: str, old: PodRecord | None, new: PodRecord | None) -> None:
        for node_name in {pod.node_name for pod in (old, new) if pod and pod.node_name}:
            self._on_change(node_name)

    def _slice_changed(self, key: str, old: StoredSlice | None, new: StoredSlice | None) -> None:
        for node_name in {it.node_name for it in (old, new) if it}:
            # One assignment, so that a worker never sees a replaced slice as missing.
            kept = {it for it in self.slices(node_name) if it.name != key}
            if new and new.node_name == node_name:
                kept.add(new)
            if kept:
                self._slices_by_node[node_name] = frozenset(kept)
            else:
                self._slices_by_node.pop(node_name, None)
            (self._on_routine if new else self._on_change)(node_name)
