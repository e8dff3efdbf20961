"""What a list of selectors is known to select, and the names in it that no device has."""

from collections.abc import Iterable, Iterator

from dra_driver.cel.checker import Comparison, Lookup, Selector, compile_selector
from dra_driver.cel.parser import CelError
from dra_driver.documents.remarks import Remark, likely_spelling, suggestion, warning
from dra_driver.documents.tree import Node
from dra_driver.models.config_parsing import quoted
from dra_driver.names import DRIVER_NAME
from dra_driver.validation.published import ATTRIBUTES, CAPACITIES, CHOICES, VERSION_ATTRIBUTES

_PUBLISHED = {"attributes": ATTRIBUTES, "capacity": CAPACITIES}


def required_values(selectors: Node) -> dict[str, str]:
    """By our attribute's name, and `driver`. A value that is ruled out comes after a `!`."""
    required = {}
    for _, selector in _compiled(selectors):
        for each in selector.requirements:
            ours = each.subject is None or each.subject.domain == DRIVER_NAME
            if ours and each.symbol in ("==", "!="):
                name = str(each.subject.name) if each.subject else "driver"
                required[name] = each.literal if each.symbol == "==" else f"!{each.literal}"
    return required


def is_misspelt_driver(name: str) -> bool:
    near = likely_spelling(name, [DRIVER_NAME], cutoff=0.9) or name == "nvidia.com"
    return bool(near) and name not in (DRIVER_NAME, f"v{DRIVER_NAME}")


def likely_class(name: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    """nvidia.com is as near to mig.nvidia.com, but means the other."""
    return DRIVER_NAME if is_misspelt_driver(name) else likely_spelling(name, known, cutoff)


def check_selectors(selectors: Node) -> Iterator[Remark]:
    for node, selector in _compiled(selectors):
        for lookup in selector.lookups:
            if text := _unknown_name(lookup):
                yield warning(node, text)
        for comparison in selector.comparisons:
            if text := _never_true(comparison):
                yield warning(node, text)


def _never_true(comparison: Comparison) -> str | None:
    subject, literal = comparison.subject, comparison.literal
    if subject is None and is_misspelt_driver(literal):
        return f"names the driver {quoted(literal)} (did you mean {DRIVER_NAME}?)"
    if subject is None or subject.domain != DRIVER_NAME:
        return None
    text = f"compares {subject.name} with {quoted(literal)}"
    if subject.name in VERSION_ATTRIBUTES:
        return (
            f"{text}, but it is a version; write .compareTo(semver('8.0.0')) {comparison.symbol} 0"
        )
    choices = CHOICES.get(str(subject.name))
    if choices and literal not in choices:
        return f"{text}{suggestion(literal, choices)}, but it is {' or '.join(choices)}"
    return None


def _unknown_name(lookup: Lookup) -> str | None:
    section, known = lookup.section, _PUBLISHED[lookup.section]
    if lookup.name is None:
        name = lookup.domain.removeprefix(f"{DRIVER_NAME}/")
        if name in known:
            return f"takes {name} for a domain; write device.{section}['{DRIVER_NAME}'].{name}"
        if is_misspelt_driver(lookup.domain):
            return f"reads the domain {lookup.domain!a} (did you mean {DRIVER_NAME}?)"
    elif lookup.domain == DRIVER_NAME and lookup.name not in known:
        other = next((each for each, names in _PUBLISHED.items() if lookup.name in names), None)
        hint = f"; it is under device.{other}" if other else suggestion(lookup.name, known)
        return f"reads {quoted(lookup.name)}, which is not in this driver's {section}{hint}"
    return None


def _compiled(selectors: Node) -> Iterator[tuple[Node, Selector]]:
    for element in selectors.elements():
        node = element.at("cel", "expression")
        try:
            yield node, compile_selector(node.text)
        except CelError:
            continue  # reported with the schema
