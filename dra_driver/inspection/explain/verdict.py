"""From all that is known of a pod to its explanation."""

from collections.abc import Iterator

from dra_driver.inspection.cluster.claims import Holding
from dra_driver.inspection.explain import claims, scheduled
from dra_driver.inspection.explain.case import Case
from dra_driver.inspection.explain.scheduling.diagnosis import why_unplaced
from dra_driver.inspection.explain.view import Explanation, Finding, State, finding, merged
from dra_driver.inspection.reasons import InspectionReason as Reason
from dra_driver.inspection.wording import amounts, listed

_ABOUT_REQUESTS = (Reason.NO_MATCH, Reason.SELECTOR_ERROR, Reason.TOO_LARGE, Reason.CONSTRAINT)


def explain_pod(case: Case) -> Explanation:
    state, summary, findings = _judge(case)
    return Explanation(
        namespace=case.pod.namespace,
        name=case.pod.name,
        state=state,
        summary=f"Pod {case.pod} {summary}",
        devices=tuple(_describe(holding, case) for holding in case.holdings),
        findings=tuple(merged(findings)),
        scheduler_message=case.scheduler_message or None,
        unread=case.unread,
    )


def _judge(case: Case) -> tuple[State, str, list[Finding]]:
    pod = case.pod
    if pod.phase in ("Succeeded", "Failed"):
        return "Ended", f"has ended ({pod.phase}), and needs no GPU", []
    if not pod.entries and not pod.device_limits:
        return "NoGpu", "asks for no GPU", [claims.NO_CLAIM]
    if not pod.node:
        return "Unscheduled", "has no GPU yet: it is not scheduled", list(_unscheduled(case))
    if not pod.entries:
        names = listed(name for name, _ in pod.device_limits)
        return "NoGpu", f"has no claim: on {pod.node} a device plugin serves its {names}", []
    if case.own_claims and not case.waiting_claims and not case.holdings:
        return "NoGpu", "has only devices of other drivers", []
    unused = list(claims.unused_claims(case))
    if not scheduled.is_prepared(case):
        causes = [*claims.absent_claims(case)] or [*scheduled.why_unprepared(case)]
        what = "its claims cannot be prepared" if causes else "its claims are being prepared"
        findings = [*causes, *scheduled.troubles(case), *unused]
        return "Starting", f"has no GPU yet: on {pod.node}, {what}", findings
    findings = [*unused, *scheduled.why_not_started(case)]
    findings += list(scheduled.troubles(case)) or claims.likely_mistakes(case)
    if len(unused) == len(pod.entries):
        return "NoGpu", f"holds a GPU on {pod.node} that no container can see", findings
    return "HasGpu", f"has its GPU, on {pod.node}", findings


def _unscheduled(case: Case) -> Iterator[Finding]:
    if gates := [gate["name"] for gate in case.pod.spec.get("schedulingGates") or ()]:
        yield finding(
            Reason.GATED,
            f"the scheduling gate {listed(gates)} holds the pod back",
            "wait for the controller that set it, such as a job queue, or remove it",
        )
    absent = list(claims.absent_claims(case))
    yield from absent
    if not absent:
        causes = [it for it in why_unplaced(case) if not gates or it.reason != Reason.OTHER_CAUSE]
        yield from causes
        is_said = case.sees_offers and any(each.reason in _ABOUT_REQUESTS for each in causes)
        yield from claims.likely_mistakes(case, with_requests=not is_said)
    yield from claims.unused_claims(case)


def _describe(holding: Holding, case: Case) -> str:
    given, host = holding.allocation, case.hosts.get(holding.allocation.pool)
    device = host.device(given.device) if host else None
    facts = (
        device.gpu.product_name if device else None,
        amounts(holding.consumed),
        "admin access" if given.admin_access else None,
    )
    about = ", ".join(filter(None, facts))
    text = f"claim {holding.claim.name}, request {given.request}: {given.device} of {given.pool}"
    return f"{text} ({about})" if about else text
