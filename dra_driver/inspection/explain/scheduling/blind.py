"""What the scheduler's own message tells a user who may not see the cluster's devices."""

import re
from collections.abc import Collection, Iterator, Sequence

from dra_driver.inspection.cluster.claims import Request
from dra_driver.inspection.explain.case import Case
from dra_driver.inspection.explain.view import Finding, finding
from dra_driver.inspection.reasons import InspectionReason as Reason
from dra_driver.inspection.wording import amounts, counted, listed
from dra_driver.validation.published import DEVICE_CLASSES
from dra_driver.validation.selection import likely_class

_GPU_TAINT = "nvidia.com/gpu"


def no_class(name: str, known: Collection[str]) -> Finding:
    likely = likely_class(name, known)
    hint = f" (did you mean {likely}?)" if likely in known and likely != name else ""
    return finding(
        Reason.NO_CLASS,
        f"the DeviceClass {name} does not exist{hint}",
        "install the chart gpu-dra-driver, with deviceClasses.create=true"
        if name in DEVICE_CLASSES or not known
        else f"set deviceClassName to {listed(known, 8, 'or')}",
    )


def from_the_scheduler(case: Case, requests: Sequence[Request]) -> Iterator[Finding]:
    message = case.scheduler_message
    if missing := re.search(r"device class (\S+) does not exist", message):
        yield no_class(missing[1], DEVICE_CLASSES)
    if error := re.search(r"selector #\d+.*CEL runtime error: .*", message):
        yield finding(Reason.SELECTOR_ERROR, error[0], "correct the selector")
    if key := _gpu_taint(case):
        yield finding(
            Reason.NODE_EXCLUDED,
            "a taint keeps the pod off some nodes, which may be those with the GPUs",
            f"if so, give the pod `tolerations: [{{key: {key}, operator: Exists}}]`",
        )
    # A node with no GPU at all says this too.
    if "cannot allocate all claims" in message:
        yield finding(
            Reason.UNAVAILABLE,
            "on the nodes that the pod may use, no matching device is free, or there is none",
            "an administrator can tell which, with "
            f"`kubectl gpu explain -n {case.pod.namespace} {case.pod.name}`",
            [*map(_asks, requests), *_own_holdings(case)],
        )


def _gpu_taint(case: Case) -> str | None:
    """Newer schedulers do not name the taint, so the usual one is then assumed."""
    if case.marks is not None or "untolerated taint" not in case.scheduler_message:
        return None
    if named := re.findall(r"untolerated taint \{([^:}]+)", case.scheduler_message):
        return next((str(key) for key in named if "gpu" in key or "nvidia" in key), None)
    tolerations = case.pod.spec.get("tolerations") or ()
    return (
        None if any(it.get("key", _GPU_TAINT) == _GPU_TAINT for it in tolerations) else _GPU_TAINT
    )


def _asks(request: Request) -> str:
    number = counted(request.count, "device") if request.count else "every device"
    share = f", with {amounts(request.capacity)}" if request.capacity else ""
    where = "".join(f", where `{' '.join(each.split())}`" for each in request.selectors)
    return f"{request} asks for {number} of class {request.class_name}{share}{where}"


def _own_holdings(case: Case) -> Iterator[str]:
    held: dict[str, list[str]] = {}
    for holding in (each for host in case.hosts.values() for each in host.holdings):
        if not (given := holding.allocation).admin_access:
            held.setdefault(f"{holding.claim} holds {given.pool}", []).append(given.device)
    return (f"claim {words} {listed(devices)}" for words, devices in held.items())
