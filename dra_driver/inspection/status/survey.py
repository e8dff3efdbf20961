"""Reads the cluster for `status`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from dra_driver.inspection.cluster.claims import (
    DeviceClass,
    Holding,
    is_allocated,
    read_holdings,
    read_requests,
)
from dra_driver.inspection.cluster.nodes import NO_NODES, NOT_INSTALLED, GpuHost, join_hosts
from dra_driver.inspection.cluster.pods import Pod
from dra_driver.inspection.cluster.reader import ClusterReader
from dra_driver.inspection.cluster.taints import Json
from dra_driver.inspection.status.devices import describe_gpus
from dra_driver.inspection.status.view import NodeView, PendingPod, StatusView
from dra_driver.kube.resources import PODS


@dataclass
class _Claims:
    holdings: list[Holding] = field(default_factory=list)
    foreign: set[tuple[str, str]] = field(default_factory=set)  # for other drivers' devices


def survey(
    reader: ClusterReader, *, namespace: str | None, own_namespace: str, node: str | None
) -> StatusView:
    """`own_namespace` is read where the whole cluster may not be."""
    reports, pools = reader.reports(node), reader.pools(node)
    classes = reader.classes(noted_as="") or {}
    claims, everywhere = reader.claims(lambda items: _sort(items, classes, node), own_namespace)
    claims = claims or _Claims()
    hosts = join_hosts(reports, pools, claims.holdings)
    reader.require_node(node, hosts)

    def pending(items: Iterator[Json]) -> tuple[PendingPod, ...]:
        pods = (pod for pod in map(Pod, items) if _waits_for_us(pod, claims))
        return tuple(
            PendingPod(namespace=p.namespace, name=p.name, node=p.node or None) for p in pods
        )

    fields = "status.phase=Pending" + (f",spec.nodeName={node}" if node else "")
    pods = reader.scan(PODS, pending, namespace, fields=fields, noted_as="")
    if pods is None:
        pods = reader.scan(PODS, pending, own_namespace, fields=fields)
    problems = () if hosts or reports is None else (NO_NODES,)
    return StatusView(
        nodes=tuple(_describe_node(host, namespace) for host in hosts.values()),
        pending_pods=pods or (),
        problems=problems if reader.is_installed else (NOT_INSTALLED,),
        counts_every_claim=everywhere,
        unread=tuple(reader.unread),
    )


def _sort(items: Iterator[Json], classes: dict[str, DeviceClass], node: str | None) -> _Claims:
    claims = _Claims()
    for item in items:
        if is_allocated(item):
            ours = list(read_holdings(item))
            claims.holdings += [each for each in ours if node in (None, each.allocation.pool)]
            is_ours = bool(ours)
        else:
            named = (classes.get(it.class_name) for each in read_requests(item) for it in each)
            is_ours = any(each is None or each.may_be_ours for each in named)
        if not is_ours:
            claims.foreign.add((item["metadata"]["namespace"], item["metadata"]["name"]))
    return claims


def _waits_for_us(pod: Pod, claims: _Claims) -> bool:
    if pod.entries:
        return any((pod.namespace, entry.claim) not in claims.foreign for entry in pod.entries)
    return bool(pod.device_limits) and not pod.node


def _describe_node(host: GpuHost, namespace: str | None) -> NodeView:
    plugin = host.report.plugin if host.report else None
    return NodeView(
        name=host.name,
        ready=plugin.ready and not host.is_withdrawn if plugin else None,
        driver_version=plugin.inventory.driver_version if plugin else None,
        problems=host.problems,
        notices=host.notices,
        gpus=describe_gpus(host, namespace),
    )
