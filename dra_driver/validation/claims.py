"""Requests and constraints that the API server takes, but that cannot get what was meant."""

from collections.abc import Iterator

from dra_driver.documents.remarks import Remark, likely_spelling, suggestion, warning
from dra_driver.documents.tree import Node
from dra_driver.models.config_parsing import quoted
from dra_driver.names import DRIVER_NAME
from dra_driver.validation.api.devices import MOST_ENTRIES
from dra_driver.validation.catalog import Catalog, Claim, Request
from dra_driver.validation.published import ATTRIBUTES, CAPACITIES
from dra_driver.validation.selection import check_selectors, is_misspelt_driver, likely_class
from dra_driver.validation.sizes import amount, check_memory

_PREFIX = f"{DRIVER_NAME}/"
_ONE_GPU = (f"{_PREFIX}parentUUID", f"{_PREFIX}uuid")


def check_claim(claim: Claim, catalog: Catalog) -> Iterator[Remark]:
    for request in claim.requests:
        yield from _check_class(request.body["deviceClassName"], catalog.names("DeviceClass"))
        yield from check_selectors(request.body["selectors"])
        if request.ours:
            yield from _check_count(request, claim)
            for key, node in request.body.at("capacity", "requests").entries().items():
                yield from _check_capacity(key.removeprefix(_PREFIX), node)
    for constraint in claim.devices["constraints"].elements():
        yield from _check_attribute(constraint["matchAttribute"])
        yield from _check_attribute(constraint["distinctAttribute"])


def _check_class(node: Node, known: list[str]) -> Iterator[Remark]:
    """A class that is in no file may well be in the cluster, so only a near miss counts."""
    name = node.text
    if name in known or name != name.lower():
        return
    if name != f"v{DRIVER_NAME}" and (likely := likely_class(name, known, 0.92)):
        yield warning(node, f"is {quoted(name)} (did you mean {likely}?)")


def _check_count(request: Request, claim: Claim) -> Iterator[Remark]:
    node = request.body["count" if request.count else "allocationMode"]
    if (request.count or 0) > MOST_ENTRIES:
        yield warning(
            node, f"is {request.count}, but no claim is given over {MOST_ENTRIES} devices"
        )
    constrained = any(
        request.is_named_by(constraint)
        and {constraint[key].text for key in ("matchAttribute", "distinctAttribute")} & {*_ONE_GPU}
        for constraint in claim.devices["constraints"].elements()
    )
    if request.shared and request.count != 1 and not constrained:
        risk = "" if request.strategy == "TimeSlicing" else ", which MPS refuses"
        yield warning(
            node,
            f"asks for several parts, which may lie on different GPUs{risk}; add the constraint "
            f"matchAttribute: {_ONE_GPU[0]}",
        )


def _check_capacity(name: str, node: Node) -> Iterator[Remark]:
    number = amount(node)
    if name not in CAPACITIES and "/" not in name:
        hint = suggestion(name, CAPACITIES) or "; a share has memory and compute"
        yield warning(node, f"is no capacity of this driver, so no device will match{hint}")
    elif name == "memory":
        yield from check_memory(node)
    elif name == "compute" and number is not None:
        rounded_up = number == 1 and str(node.value) != "1"  # as 0.25 and 250m are
        if rounded_up or not 1 <= number <= 100:
            yield warning(node, f"is {node.value}, but counts percent of the GPU, from 1 to 100")


def _check_attribute(node: Node) -> Iterator[Remark]:
    domain, _, name = node.text.partition("/")
    if name and (is_misspelt_driver(domain) or (domain == DRIVER_NAME and name not in ATTRIBUTES)):
        likely = likely_spelling(name, ATTRIBUTES)
        hint = f" (did you mean {_PREFIX}{likely}?)" if likely else ""
        yield warning(node, f"is {quoted(node.value)}, which this driver does not publish{hint}")
