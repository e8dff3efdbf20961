"""Amounts and lists, as a person would say them."""

from collections.abc import Iterable, Mapping

from dra_driver.models.quantity import MIB

_GIB = 1024 * MIB


def size(amount: int) -> str:
    """Rounded down to a tenth, so that a claim for what is said to be left does fit."""
    if amount < _GIB:
        return f"{amount // MIB}Mi" if amount >= MIB else str(amount)
    return f"{amount * 10 // _GIB / 10:.1f}".removesuffix(".0") + "Gi"


def capacity_amount(name: str, amount: int) -> str:
    if amount == 0:
        return f"no {name}"
    if name == "memory":
        return f"{size(amount)} of memory"
    return f"{amount}% of compute" if name == "compute" else f"{amount} {name}"


def amounts(capacities: Mapping[str, int]) -> str:
    """Memory first. Every share is one client, which goes without saying."""
    names = sorted(capacities, key=lambda name: name != "memory")
    said = (name for name in names if (name, capacities[name]) != ("clients", 1))
    return listed(capacity_amount(name, capacities[name]) for name in said)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def listed(words: Iterable[object], most: int = 4, conjunction: str = "and") -> str:
    """Without repeats."""
    unique = list(dict.fromkeys(map(str, words)))
    if len(unique) > most + 1:
        unique = [*unique[:most], f"{len(unique) - most} more"]
    return f" {conjunction} ".join(filter(None, (", ".join(unique[:-1]), *unique[-1:])))
