"""Opaque configs: what the plugin would refuse when it prepares the claim."""

from collections.abc import Iterator

from dra_driver.documents.remarks import Remark, error, warning
from dra_driver.documents.tree import Node
from dra_driver.models.config_parsing import ConfigError, parse_config, quoted
from dra_driver.names import DRIVER_NAME
from dra_driver.validation.catalog import CONFIG_KINDS, Claim, Request, our_configs
from dra_driver.validation.selection import is_misspelt_driver
from dra_driver.validation.sizes import amount, check_memory

_FOR_ALL = "defaultPinnedDeviceMemoryLimit"
_PER_DEVICE = "defaultPerDevicePinnedMemoryLimit"
_THREADS = "defaultActiveThreadPercentage"


def check_configs(holder: Node) -> Iterator[Remark]:
    """Each entry by itself. `holder` is a claim's devices or a class's spec."""
    for entry in holder["config"].elements():
        driver, parameters = entry.at("opaque", "driver"), entry.at("opaque", "parameters")
        if driver.value == DRIVER_NAME and isinstance(parameters.value, dict):
            yield from _check_parameters(parameters)
        elif is_misspelt_driver(driver.text) or (driver.text and _is_for_gpus(parameters)):
            text = f"is {quoted(driver.value)} (did you mean {DRIVER_NAME}?)"
            yield warning(driver, f"{text}, so this driver will pass the config over")


def check_use(claim: Claim) -> Iterator[Remark]:
    """Each entry against the requests that it applies to."""
    in_force = {r.name: found[-1] for r in claim.requests if (found := claim.configs_for(r))}
    for request in claim.requests:
        if request.name in in_force:
            yield from _check_fit(in_force[request.name].at("opaque", "parameters"), request)
    for entry in our_configs(claim.devices):
        users = [request for request in claim.requests if in_force.get(request.name) == entry]
        if users:
            yield from _check_indices(entry, users)
        else:
            yield from _check_unused(entry, claim)


def _is_for_gpus(parameters: Node) -> bool:
    return (
        parameters["apiVersion"].text.startswith("resource.nvidia.com/")
        and parameters["kind"].text in CONFIG_KINDS.values()
    )


def _check_parameters(parameters: Node) -> Iterator[Remark]:
    refused = []
    try:
        parse_config(parameters.value)
    except ConfigError as refusal:
        refused = [error(parameters.at(*each.path), each.text) for each in refusal.mistakes]
    yield from refused
    mps = parameters.at("sharing", "mpsConfig")
    for limit in (mps[_FOR_ALL], *mps[_PER_DEVICE].entries().values()):
        if limit.field not in (remark.field for remark in refused):
            yield from check_memory(limit)
    if mps[_THREADS].value == 0 and not refused:
        yield warning(
            mps[_THREADS], "is 0, which MPS takes for no limit; leave it out to mean that"
        )


def _check_fit(parameters: Node, request: Request) -> Iterator[Remark]:
    kind, sharing = parameters["kind"], parameters["sharing"]
    needed = CONFIG_KINDS.get(request.device_type or "")
    if needed and kind.text in CONFIG_KINDS.values() and kind.text != needed:
        yield error(kind, f"is {kind.text}, but must be {needed} for request {request.name}")
    if sharing.value and request.body["adminAccess"].value is True:
        text = f"is set, but request {request.name} has adminAccess, which may change nothing"
        yield error(sharing, text)
    if request.shared:
        yield from _check_share(sharing, request)


def _check_share(sharing: Node, request: Request) -> Iterator[Remark]:
    """A warning, as only the cluster knows for certain that the device is shared."""
    why = f"the plugin refuses that if request {request.name} gets a shared device"
    strategy, mps = sharing["strategy"], sharing["mpsConfig"]
    if request.strategy and strategy.text in {"MPS", "TimeSlicing"} - {request.strategy}:
        yield warning(strategy, f"is {strategy.text}, not the policy's {request.strategy}; {why}")
    interval = sharing.at("timeSlicingConfig", "interval")
    for node in (mps["shmSize"], interval):
        if node.value not in (None, "Default"):
            yield warning(node, f"would change the device for its other claims; {why}")
    asked = request.body.at("capacity", "requests")
    for limit, capacity in ((mps[_FOR_ALL], asked["memory"]), (mps[_THREADS], asked["compute"])):
        most = amount(capacity)
        if most and (amount(limit) or 0) > most:
            yield warning(limit, f"is {limit.value}, above the {capacity.value} asked for; {why}")


def _check_indices(entry: Node, users: list[Request]) -> Iterator[Remark]:
    if any(request.count is None for request in users):
        return
    most = sum(request.count or 0 for request in users)
    limits = entry.at("opaque", "parameters", "sharing", "mpsConfig", _PER_DEVICE)
    for key, node in limits.entries().items():
        if key.isascii() and key.isdecimal() and len(key) <= 3 and int(key) >= most:
            text = f"is for no device: an index counts this config's own {most}, from 0"
            yield error(node, text)


def _check_unused(entry: Node, claim: Claim) -> Iterator[Remark]:
    named = [request for request in claim.requests if request.is_named_by(entry)]
    for request in named:
        if entry in (configs := claim.configs_for(request)):
            text = f"has no effect: the entry on line {configs[-1].line} replaces it; none merge"
            yield warning(entry, text)
            return
    if named:
        kind = entry.at("opaque", "parameters", "kind")
        needed = CONFIG_KINDS.get(named[0].device_type or "")
        yield warning(kind, f"is {kind.text}, which fits no request (did you mean {needed}?)")
