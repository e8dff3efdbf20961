"""What the scheduler's own message tells a user who may not see the cluster's devices."""

import re
from collections.abc import Iterator, Sequence

from dra_driver.documents.remarks import suggestion
from dra_driver.inspection.cluster.claims import Request
from dra_driver.inspection.explain.case import Case
from dra_driver.inspection.explain.view import Finding, finding
from dra_driver.inspection.reasons import InspectionReason as Reason
from dra_driver.inspection.wording import amounts, counted, listed
from dra_driver.validation.published import DEVICE_CLASSES


def from_the_scheduler(case: Case, requests: Sequence[Request]) -> Iterator[Finding]:
    message = case.scheduler_message
    if missing := re.search(r"device class (\S+) does not exist", message):
        yield finding(
            Reason.NO_CLASS,
            f"there is no DeviceClass {missing[1]}{suggestion(missing[1], DEVICE_CLASSES)}",
            f"correct deviceClassName; the usual classes are {listed(DEVICE_CLASSES)}",
        )
    elif error := re.search(r"selector #\d+.*CEL runtime error: .*", message):
        yield finding(Reason.SELECTOR_ERROR, error[0], "correct the selector")
    elif "cannot allocate all claims" in message:
        yield finding(
            Reason.UNAVAILABLE,
            "on the nodes that the pod may use, no matching device is free, or there is none",
            "an administrator can tell which, with "
            f"`kubectl gpu explain -n {case.pod.namespace} {case.pod.name}`",
            [*map(_asks, requests), *_own_holdings(case)],
        )
    elif "untolerated taint" in message:
        keys = re.findall(r"untolerated taint \{([^:}]+)", message)
        key = next((each for each in keys if "gpu" in each), "nvidia.com/gpu")
        yield finding(
            Reason.NODE_EXCLUDED,
            "a taint keeps the pod off some nodes, which may be those with the GPUs",
            f"if so, give the pod `tolerations: [{{key: {key}, operator: Exists}}]`",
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
