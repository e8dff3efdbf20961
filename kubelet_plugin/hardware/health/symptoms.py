"""Reading faults out of what NVML reports."""

from dra_driver.models.inventory import Fault, FaultKind, Gpu
from dra_driver.nvml import codes
from dra_driver.nvml.findings import Failure, GpuEvent, Look
from kubelet_plugin.hardware.health.policy import FATAL_XIDS, HealthPolicy

_ECC_MESSAGE = "uncorrectable ECC error, which needs a GPU reset"


def faults_of_event(event: GpuEvent, gpu: Gpu | None, policy: HealthPolicy) -> list[Fault]:
    if event.xid is None:
        return [Fault(uuid=event.uuid, kind=FaultKind.ECC, message=_ECC_MESSAGE)]
    if not policy.is_fatal(event.xid):
        return []
    message = f"XID {event.xid}: {FATAL_XIDS.get(event.xid, 'listed in health.fatalXids')}"
    fault = Fault(uuid=event.uuid, kind=FaultKind.XID, value=str(event.xid), message=message)
    # The compute instances of one GPU instance share its memory and engines, and so its faults.
    faults = []
    for mig in gpu.mig_devices if gpu else ():
        if mig.gpu_instance_id == event.gpu_instance_id:
            place = {"gpu_uuid": event.uuid, "slot": mig.slot} if gpu and gpu.partitioning else {}
            faults.append(fault.model_copy(update={"uuid": mig.uuid, **place}))
    return faults or [fault]


def faults_of_result(uuid: str, result: Look | Failure) -> list[Fault]:
    if isinstance(result, Failure):
        needs_reset = result.code == codes.RESET_REQUIRED
        kind = FaultKind.RESET_REQUIRED if needs_reset else FaultKind.GPU_LOST
        return [Fault(uuid=uuid, kind=kind, message=f"NVML cannot reach the GPU: {result.text}")]
    faults = []
    if needs := result.vitals.needs:
        message = f"the driver reports that the GPU needs {needs}"
        faults.append(Fault(uuid=uuid, kind=FaultKind.RESET_REQUIRED, message=message))
    if result.vitals.uncorrectable_errors and not _contains_memory_errors(result.gpu):
        faults.append(Fault(uuid=uuid, kind=FaultKind.ECC, message=_ECC_MESSAGE))
    return faults


def _contains_memory_errors(gpu: Gpu) -> bool:
    """Such a GPU also counts errors that cost one application only (XID 94)."""
    major, _, minor = (gpu.cuda_compute_capability or "").partition(".")
    return not major or int(major) >= 9 or (major, minor) == ("8", "0")
