"""Metrics of the node's state, worked out when Prometheus asks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dra_driver.models.gpu_node import GpuNodeStatus
from dra_driver.models.prepared import Phase, PreparedClaim
from dra_driver.models.quantity import MIB
from dra_driver.models.shapes import parse_name
from dra_driver.names import DRIVER_NAME
from dra_driver.nvml.findings import GpuProcess
from dra_driver.supervisor.status import DaemonStatus
from kubelet_plugin.node.pods import PodView
from kubelet_plugin.telemetry.limits import limits_of
from kubelet_plugin.telemetry.memory import memory_in_use

_Key = TypeVar("_Key", bound=tuple[str, ...])


@dataclass(frozen=True, kw_only=True, eq=False)
class NodeCollector(Collector):
    node_name: str
    status: Callable[[], GpuNodeStatus]
    records: Callable[[], Iterable[PreparedClaim]]
    pods: Callable[[], Iterable[PodView]]
    processes: Callable[[], Iterable[GpuProcess]]
    daemon_status: Callable[[str], DaemonStatus]

    def collect(self) -> Iterator[Metric]:
        records = [record for record in self.records() if record.phase is Phase.PREPARED]
        yield from self._of_the_node(self.status(), records)
        yield from self._of_claims(records)

    def _of_the_node(self, status: GpuNodeStatus, records: list[PreparedClaim]) -> Iterator[Metric]:
        yield self._gauge("gpu_dra_node_ready", "1 while devices are offered.", {(): status.ready})
        yield self._gauge(
            "gpu_dra_node_problem",
            "1 for each problem in the GpuNode.",
            {(problem.reason,): 1 for problem in status.problems},
            "reason",
        )
        held = {d.uuid for r in records for d in r.devices if not d.allocation.admin_access}
        states = Counter({("free",): 0, ("in_use",): 0, ("unhealthy",): 0})
        for device in status.inventory.devices.values():
            is_faulty = any(fault.affects(device) for fault in status.faults)
            states["unhealthy" if is_faulty else "in_use" if device.uuid in held else "free",] += 1
        # The place of a carved device keeps its fault when the device has gone.
        existing = {device.uuid for device in status.inventory.devices.values()}
        states["unhealthy",] += len({it.uuid for it in status.faults if it.slot} - existing)
        yield self._gauge("gpu_dra_devices", "GPUs and MIG devices.", states, "state")

    def _of_claims(self, records: list[PreparedClaim]) -> Iterator[Metric]:
        kinds = Counter({(DRIVER_NAME, "gpu"): 0, (DRIVER_NAME, "mig"): 0})
        kinds.update(
            (DRIVER_NAME, "gpu" if device.uuid == device.gpu_uuid else "mig")
            for record in records
            for device in record.devices
        )
        yield self._gauge(
            "nvidia_dra_prepared_devices", "Of all prepared claims.", kinds, "driver", "device_type"
        )
        restarts = CounterMetricFamily(
            "gpu_dra_mps_restarts", "Of each running MPS daemon.", labels=("node", "daemon")
        )
        for daemon_id in sorted({daemon.id for record in records for daemon in record.daemons}):
            restarts.add_metric((self.node_name, daemon_id), self.daemon_status(daemon_id).restarts)
        yield restarts
        used = memory_in_use(self.processes(), records, self.pods()) if records else {}
        yield self._gauge(
            "gpu_dra_memory_used_bytes",
            "GPU memory that a pod's processes hold.",
            {tuple(user): amount for user, amount in used.items()},
            *("device", "claim_namespace", "claim", "workload_pod"),
        )
        yield self._gauge(
            "gpu_dra_memory_limit_bytes",
            "The MPS limit of each process of a claim.",
            dict(_limits(records)),
            *("device", "claim_namespace", "claim"),
        )

    def _gauge(
        self, name: str, meaning: str, values: Mapping[_Key, float], *labels: str
    ) -> GaugeMetricFamily:
        family = GaugeMetricFamily(name, meaning, labels=("node", *labels))
        for key, value in values.items():
            family.add_metric((self.node_name, *key), value)
        return family


def _limits(records: list[PreparedClaim]) -> Iterator[tuple[tuple[str, ...], int]]:
    for record in records:
        for device in record.devices:
            if mib := limits_of(record, device).memory_mib.get(device.uuid):
                name = parse_name(device.allocation.device)[0]
                yield (name, record.ref.namespace, record.ref.name), mib * MIB
