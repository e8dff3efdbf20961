"""The state machine: in service, faulty, held down, and in service again on probation."""

from collections.abc import Iterable

from pydantic import Field

from dra_driver.models.base import Model
from dra_driver.models.inventory import Fault, FaultKind
from dra_driver.nvml.findings import Failure, Look
from kubelet_plugin.hardware.health.policy import MEMORY_XIDS, HealthPolicy
from kubelet_plugin.hardware.health.symptoms import faults_of_result


class Case(Model):
    """The recent history of one GPU or MIG device. With no faults, it is on probation."""

    gpu_uuid: str
    faults: tuple[Fault, ...] = ()  # the first of each kind
    strikes: int = 0
    sound_since: float | None = None
    returned_at: float | None = None


class Ledger(Model):
    cases: dict[str, Case] = Field(default_factory=dict)  # by Fault.subject

    @property
    def faults(self) -> tuple[Fault, ...]:
        return tuple(fault for _, case in sorted(self.cases.items()) for fault in case.faults)

    def is_faulty(self, uuid: str) -> bool:
        return uuid in self.cases and bool(self.cases[uuid].faults)

    def returns_at(self, uuid: str, policy: HealthPolicy) -> float | None:
        case = self.cases.get(uuid)
        if case is None or case.sound_since is None:
            return None
        return case.sound_since + policy.hold_down_after(case.strikes)

    def struck(self, gpu_uuid: str, faults: Iterable[Fault]) -> "Ledger":
        """Faults that arrive while a device is out restart its hold-down, but are no new strike."""
        cases = dict(self.cases)
        for fault in faults:
            case = cases.get(fault.subject, Case(gpu_uuid=gpu_uuid))
            is_new = all(fault.kind != other.kind for other in case.faults)
            cases[fault.subject] = Case(
                gpu_uuid=gpu_uuid,
                faults=(*case.faults, fault) if is_new else case.faults,
                strikes=case.strikes if case.faults else case.strikes + 1,
            )
        return Ledger(cases=cases)

    def examined(
        self, gpu_uuid: str, result: Look | Failure, policy: HealthPolicy, now: float
    ) -> "Ledger":
        """Only a look at the GPU moves it, or one of its MIG devices, towards service."""
        faults = faults_of_result(gpu_uuid, result)
        cases = {}
        for uuid, case in self.struck(gpu_uuid, faults).cases.items():
            if case.gpu_uuid != gpu_uuid:
                cases[uuid] = case
            elif not case.faults:
                if now - (case.returned_at or 0) < policy.probation_seconds:
                    cases[uuid] = case
            elif faults or (uuid == gpu_uuid and _awaits_reset(case, result)):
                cases[uuid] = case.model_copy(update={"sound_since": None})
            else:
                cases[uuid] = _held_down(case, policy, now)
        return Ledger(cases=cases)

    def under(self, policy: HealthPolicy) -> "Ledger":
        """Without the faults that this policy would not have raised."""
        if not policy.enabled:
            return Ledger()
        cases = {}
        for uuid, case in self.cases.items():
            kept = tuple(f for f in case.faults if (x := _xid(f)) is None or policy.is_fatal(x))
            if kept or not case.faults:
                cases[uuid] = case.model_copy(update={"faults": kept})
        return Ledger(cases=cases)


def _held_down(case: Case, policy: HealthPolicy, now: float) -> Case:
    since = now if case.sound_since is None else case.sound_since
    if now >= since + policy.hold_down_after(case.strikes):
        return Case(gpu_uuid=case.gpu_uuid, strikes=case.strikes, returned_at=now)
    return case.model_copy(update={"sound_since": since})


def _awaits_reset(case: Case, result: Look | Failure) -> bool:
    of_memory = any(f.kind == FaultKind.ECC or _xid(f) in MEMORY_XIDS for f in case.faults)
    return of_memory and isinstance(result, Look) and result.vitals.uncorrectable_errors > 0


def _xid(fault: Fault) -> int | None:
    return int(fault.value) if fault.kind == FaultKind.XID and fault.value.isdecimal() else None
