"""A GPU node, from the three kinds of object that describe it, any of which may be unread."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from pydantic import ValidationError

from dra_driver.inspection.cluster.claims import Holding
from dra_driver.inspection.cluster.pools import Pool
from dra_driver.inspection.cluster.taints import Json
from dra_driver.inspection.reasons import InspectionReason
from dra_driver.models.gpu_node import ControllerStatus, GpuNodeStatus
from dra_driver.models.inventory import Device, Fault
from dra_driver.models.shapes import parse_name
from dra_driver.problems import Problem

_SHAPE_CHANGING = "ShapeChanging"  # a reason of the controller
_NOT_OFFERED = Problem(
    InspectionReason.NOT_OFFERED,
    "the plugin found healthy GPUs, but no ResourceSlice offers them",
    "check that the controller and this node's kubelet plugin are Ready: "
    "`kubectl get pods -A -l app.kubernetes.io/part-of=gpu-dra-driver -o wide`",
)
NOT_INSTALLED = Problem(
    InspectionReason.NOT_INSTALLED,
    "the cluster has no GpuNode resource, so this driver is not installed",
    "install the chart gpu-dra-driver, or check that this is the right --context",
)
NO_NODES = Problem(
    InspectionReason.NO_NODES,
    "no node has reported a GPU",
    "check that the kubelet plugin runs on the GPU nodes, with `kubectl get pods -A -l "
    "app.kubernetes.io/component=kubelet-plugin -o wide`; it goes only where "
    "kubeletPlugin.affinity and tolerations let it, such as to nodes labelled "
    "nvidia.com/gpu.present=true",
)
_UNREADABLE = Problem(
    InspectionReason.VERSION_SKEW,
    "the GpuNode is in a form that this command cannot read",
    "use the gpu-dra of the installed release",
)


@dataclass(frozen=True)
class NodeReport:
    """A GpuNode's status."""

    plugin: GpuNodeStatus
    controller: ControllerStatus


@dataclass(frozen=True, kw_only=True)
class GpuHost:
    name: str
    report: NodeReport | None = None  # None: unread, or the node is another driver's
    pool: Pool | None = None  # None: unread
    holdings: list[Holding] = field(default_factory=list)

    @property
    def is_withdrawn(self) -> bool:
        """Nothing is on offer, and neither a fault nor a change of policy accounts for that."""
        if not self.report or not self.pool or self.pool.offers or not self.report.plugin.ready:
            return False
        is_changing = any(notice.reason == _SHAPE_CHANGING for notice in self.notices)
        return not is_changing and not all(map(self.faults_of, self.report.plugin.inventory.offers))

    @property
    def problems(self) -> tuple[Problem, ...]:
        own = self.report.plugin.problems if self.report else ()
        return (_NOT_OFFERED, *own) if self.is_withdrawn else own

    @property
    def notices(self) -> tuple[Problem, ...]:
        return self.report.controller.notices if self.report else ()

    def device(self, published_name: str) -> Device | None:
        """The GPU or MIG device as the plugin knows it."""
        if self.report is None:
            return None
        inventory, name = self.report.plugin.inventory, parse_name(published_name)[0]
        return inventory.devices.get(name) or inventory.offers.get(name)

    def faults_of(self, published_name: str) -> list[Fault]:
        faults = self.report.plugin.faults if self.report else ()
        device = self.device(published_name) if faults else None
        return [fault for fault in faults if device and fault.affects(device)]

    def faults_of_gpu(self, name: str) -> list[Fault]:
        """Its own, and those of a place on it where there is no MIG device now."""
        plugin = self.report.plugin if self.report else GpuNodeStatus()
        return [
            fault
            for gpu in plugin.inventory.gpus
            for fault in plugin.faults
            if gpu.name == name
            and gpu.uuid in (fault.uuid, fault.gpu_uuid)
            and not any(fault.uuid == mig.uuid for mig in gpu.mig_devices)
        ]


def gpu_name(published_name: str) -> str:
    """gpu-0, of gpu-0-mig-1g5gb-19-0-mps."""
    return parse_name(published_name)[0].partition("-mig-")[0]


def read_report(item: Json) -> NodeReport:
    status = item.get("status") or {}
    try:
        return NodeReport(
            GpuNodeStatus.model_validate(status), ControllerStatus.model_validate(status)
        )
    except ValidationError:
        unknown = GpuNodeStatus(reason=_UNREADABLE.reason, problems=(_UNREADABLE,))
        return NodeReport(unknown, ControllerStatus())


def join_hosts(
    reports: dict[str, NodeReport] | None,
    pools: dict[str, Pool] | None,
    holdings: Iterable[Holding],
) -> dict[str, GpuHost]:
    held: dict[str, list[Holding]] = {}
    for holding in holdings:
        held.setdefault(holding.allocation.pool, []).append(holding)
    return {
        name: GpuHost(
            name=name,
            report=(reports or {}).get(name),
            pool=None if pools is None else pools.get(name, Pool()),
            holdings=held.get(name, []),
        )
        for name in sorted({*(reports or ()), *(pools or ()), *held})
    }
