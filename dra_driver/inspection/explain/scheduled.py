"""A pod that has a node: whether its GPUs were prepared, and what has gone wrong with them."""

import re
from collections.abc import Iterator

from dra_driver.inspection.cluster.claims import is_allocated, read_holdings, read_requests
from dra_driver.inspection.explain.case import Case
from dra_driver.inspection.explain.view import Finding, finding, passed_on
from dra_driver.inspection.reasons import InspectionReason as Reason
from dra_driver.inspection.wording import listed
from dra_driver.models.shapes import parse_name

_PREPARE_FAILED = "FailedPrepareDynamicResources"
_OVER_BY_NOW = ("FailedScheduling", "FailedResourceClaimCreation")
_BEFORE_THE_SANDBOX = (None, "ContainerCreating", "PodInitializing")
# The plugin's own words, after whatever the kubelet puts before them.
_PLUGIN_ERROR = re.compile(r"(?s): (?!NodePrepare)([A-Z][a-z]+(?:[A-Z][a-z0-9]+)+): (.+); (.+)")


def is_prepared(case: Case) -> bool:
    """The kubelet prepares a pod's claims before it makes the pod's sandbox."""
    pod = case.pod
    return (
        pod.phase != "Pending"
        or pod.condition("PodReadyToStartContainers").get("status") == "True"
        or any(
            "running" in state
            or "terminated" in state
            or (state.get("waiting") or {}).get("reason") not in _BEFORE_THE_SANDBOX
            for _, state in pod.container_states()
        )
    )


def why_unprepared(case: Case) -> Iterator[Finding]:
    pod = case.pod
    if case.waiting_claims:
        yield _bypassed(case)
    elif failures := [event for event in case.warnings if event.reason == _PREPARE_FAILED]:
        yield _failure(failures[-1].message, case)
    elif others := [it for it in case.warnings if it.reason not in _OVER_BY_NOW]:
        yield finding(
            Reason.OTHER_CAUSE,
            f"the kubelet reports {others[-1].reason}: {others[-1].message}",
            f"see `kubectl describe pod -n {pod.namespace} {pod.name}`",
        )
    host = case.hosts.get(pod.node)
    if host and host.report and not host.report.plugin.ready:
        yield from (passed_on(problem, pod.node) for problem in host.problems)


def why_not_started(case: Case) -> Iterator[Finding]:
    for name, state in case.pod.container_states():
        waiting = state.get("waiting") or {}
        if waiting.get("reason") not in _BEFORE_THE_SANDBOX:
            cause = ": ".join(filter(None, (waiting["reason"], waiting.get("message"))))
            yield finding(
                Reason.OTHER_CAUSE,
                f"its claims are prepared, but container {name} waits with {cause}",
                f"see `kubectl describe pod -n {case.pod.namespace} {case.pod.name}`",
            )


def troubles(case: Case) -> Iterator[Finding]:
    """What the driver has to say of a pod that was given its devices."""
    for event in case.warnings:
        if event.component.startswith("gpu-dra"):
            message, _, remedy = event.message.rpartition("; ")
            yield finding(event.reason, message or remedy, remedy if message else "")
    if host := case.hosts.get(case.pod.node):
        for name in (holding.allocation.device for holding in case.holdings):
            if faults := host.faults_of(name):
                yield finding(
                    Reason.UNHEALTHY,
                    f"{name} of {host.name} has a fault: {listed(it.message for it in faults)}",
                    "to move to another GPU, delete the pod, and its claim if that is its own",
                )
        said = {fault.message for fault in host.report.plugin.faults} if host.report else set()
        if host.report and host.report.plugin.ready:
            others = (it for it in host.problems if not any(text in it.message for text in said))
            yield from (passed_on(problem, host.name) for problem in others)
        # Without its feature gate, the API server drops a claim's capacity and leaves no trace.
        if any(parse_name(each.allocation.device)[1] is None for each in case.holdings):
            yield from (passed_on(notice, host.name) for notice in host.notices)
    yield from _whole_by_surprise(case)


def _bypassed(case: Case) -> Finding:
    names = listed(claim["metadata"]["name"] for claim in case.waiting_claims)
    return finding(
        Reason.BYPASSED,
        f"the pod is on {case.pod.node}, but nothing has allocated claim {names}: only the "
        "scheduler does that, and spec.nodeName passes it by",
        f"replace nodeName with `nodeSelector: {{kubernetes.io/hostname: {case.pod.node}}}`",
    )


def _failure(message: str, case: Case) -> Finding:
    if words := _PLUGIN_ERROR.search(message):
        return finding(words[1], words[2], words[3])
    return finding(
        Reason.PREPARE_FAILED,
        f"the kubelet got no answer that it could use from the plugin: {message}",
        "check the plugin's pod and its log: `kubectl get pods -A -l app.kubernetes.io/component="
        f"kubelet-plugin --field-selector spec.nodeName={case.pod.node}`",
    )


def _whole_by_surprise(case: Case) -> Iterator[Finding]:
    for claim in filter(is_allocated, case.own_claims):
        asking = {it.name: it for choices in read_requests(claim) for it in choices if it.capacity}
        for given in (holding.allocation for holding in read_holdings(claim)):
            if given.request in asking and parse_name(given.device)[1] is None:
                yield finding(
                    Reason.NOT_SHARED,
                    f"{asking[given.request]} names a capacity, but holds all of {given.device}, "
                    "with no limit, as no sharing policy covers that device",
                    "to get a share, add a policy with `strategy: MPS` to the Helm value "
                    "sharingPolicies; to get a device of at least that size, do nothing",
                )
