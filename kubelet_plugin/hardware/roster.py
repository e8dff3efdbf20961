"""Every GPU seen since the node booted, and its health. Pure."""

from pydantic import Field

from dra_driver.models.base import Model
from dra_driver.models.inventory import Fault, Gpu
from dra_driver.nvml import codes
from dra_driver.nvml.findings import Failure, GpuEvent, Look, Survey
from dra_driver.nvml.verdict import RESET, label, offered_gpus, problems_of
from dra_driver.problems import Problem
from kubelet_plugin.hardware.health import HealthPolicy
from kubelet_plugin.hardware.health.ledger import Ledger
from kubelet_plugin.hardware.health.symptoms import faults_of_event
from kubelet_plugin.hardware.reasons import HardwareReason

_UNLISTED = Failure(codes.GPU_IS_LOST, "the driver no longer lists it")


class Roster(Model):
    count: int = 0
    # What NVML's indices stand for, which holds only while its count stays the same.
    uuids: dict[int, str] = Field(default_factory=dict)
    failures: dict[int, Failure] = Field(default_factory=dict)
    # The last good look, by UUID.
    looks: dict[str, Look] = Field(default_factory=dict)
    ledger: Ledger = Ledger()

    @property
    def released(self) -> frozenset[int]:
        """The indices that must not be kept open, as that would block a reset."""
        return frozenset(self.failures).union(
            index
            for index, uuid in self.uuids.items()
            if self.ledger.is_faulty(uuid) or self.looks[uuid].vitals.mig_mode_pending
        )

    def index_of(self, uuid: str) -> int | None:
        return next((index for index, other in self.uuids.items() if other == uuid), None)

    def gpus(self, policy: HealthPolicy) -> tuple[Gpu, ...]:
        """A lost GPU stays, so that its pods can be told, but only where a fault marks it."""
        answering = {uuid for index, uuid in self.uuids.items() if index not in self.failures}
        looks = self.looks.items()
        return offered_gpus(look for uuid, look in looks if policy.enabled or uuid in answering)

    def faults(self, gpus: tuple[Gpu, ...]) -> tuple[Fault, ...]:
        present = {gpu.uuid for gpu in gpus} | {mig.uuid for gpu in gpus for mig in gpu.mig_devices}
        return tuple(
            fault for fault in self.ledger.faults if (fault.gpu_uuid or fault.uuid) in present
        )

    def problems(self) -> tuple[Problem, ...]:
        faulty = tuple(
            _fault_problem(look.gpu, faults)
            for look in sorted(self.looks.values(), key=lambda look: look.gpu.index)
            if (faults := self.faults((look.gpu,)))
        )
        results: dict[int, Look | Failure] = {i: self.looks[uuid] for i, uuid in self.uuids.items()}
        results.update(self.failures)
        # A fault says all there is to say about its GPU.
        others = {
            index: result
            for index, result in results.items()
            if not self.ledger.is_faulty(self.uuids.get(index, ""))
        }
        return faulty + problems_of(self.count, others)

    def struck(self, event: GpuEvent, policy: HealthPolicy) -> "Roster":
        look = self.looks.get(event.uuid)
        faults = faults_of_event(event, look.gpu if look else None, policy)
        return self.model_copy(update={"ledger": self.ledger.struck(event.uuid, faults)})

    def surveyed(self, survey: Survey, policy: HealthPolicy, now: float) -> "Roster":
        same = survey.driver.count == self.count
        uuids, failures = (dict(self.uuids), dict(self.failures)) if same else ({}, {})
        looks = dict(self.looks)
        results: dict[str, Look | Failure] = {}
        for index, result in survey.results.items():
            if isinstance(result, Failure):
                failures[index] = result
                continue
            uuid = result.gpu.uuid
            failures.pop(index, None)
            uuids = {i: other for i, other in uuids.items() if other != uuid} | {index: uuid}
            looks[uuid] = results[uuid] = _completed(result, looks.get(uuid))
        for index, result in survey.results.items():
            if isinstance(result, Failure) and index in uuids:
                results[uuids[index]] = result
        listed_names = {looks[uuid].gpu.name for uuid in uuids.values()}
        for uuid in looks.keys() - uuids.values():
            if looks[uuid].gpu.name in listed_names:
                del looks[uuid]  # another GPU has taken its place
            else:
                results[uuid] = _UNLISTED
        ledger = self.ledger
        if policy.enabled:
            for uuid, result in results.items():
                ledger = ledger.examined(uuid, result, policy, now)
        count = survey.driver.count
        return Roster(count=count, uuids=uuids, failures=failures, looks=looks, ledger=ledger)


def _fault_problem(gpu: Gpu, faults: tuple[Fault, ...]) -> Problem:
    uuids = dict.fromkeys(fault.uuid for fault in faults)
    subject = label(gpu) if gpu.uuid in uuids else f"{', '.join(uuids)} on {label(gpu)}"
    causes = "; ".join(dict.fromkeys(fault.message for fault in faults))
    return Problem(
        HardwareReason.GPU_FAULTY,
        f"{subject} takes no new claims: {causes}",
        f"it returns by itself once it is sound and its hold-down is over; if not, {RESET}",
    )


def _completed(look: Look, before: Look | None) -> Look:
    """A passing error must not rename a GPU, nor take its description from under its pods."""
    if before is None:
        return look
    if look.vitals.needs:
        gpu = before.gpu.model_copy(update={"index": look.gpu.index})
        return before.model_copy(update={"gpu": gpu, "vitals": look.vitals})
    if look.gpu.mig_enabled and look.gpu.partitioning:
        # MIG mode takes the links down, and they return when the GPU is given out whole.
        look = look.model_copy(update={"nvlink_ends": look.nvlink_ends or before.nvlink_ends})
    unread = {gap.subject for gap in look.gaps} & Gpu.model_fields.keys() - {"mig_enabled"}
    if "pci_bus_id" in unread:
        unread |= {"pcie_root", "numa_node"}
    if not unread:
        return look
    gpu = look.gpu.model_copy(update={field: getattr(before.gpu, field) for field in unread})
    return look.model_copy(update={"gpu": gpu})
