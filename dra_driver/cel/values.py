"""The values of a running selector that Python has no type for, and how a run can fail."""

import re
from dataclasses import dataclass
from typing import Any

from dra_driver.models.quantity import format_quantity, parse_quantity

_NUMBER = "(0|[1-9][0-9]*)"
_SEMVER = re.compile(rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-([0-9A-Za-z.-]+))?(?:\+[0-9A-Za-z.-]+)?")


class EvaluationError(Exception):
    """The scheduler meets the same error, and then gives up on the pod."""


class MissingKey(EvaluationError):
    def __init__(self, key: object) -> None:
        super().__init__(f"no such key: {key}")
        self.key = key


class Unsupported(Exception):
    """The selector uses a part of CEL that is not built here, so its result is unknown."""


@dataclass(frozen=True, order=True, slots=True)
class Quantity:
    amount: int

    @classmethod
    def of(cls, text: str) -> "Quantity":
        try:
            return cls(parse_quantity(text))
        except ValueError as error:
            raise EvaluationError(f"{text!a} {error}") from None

    def __str__(self) -> str:
        return format_quantity(self.amount)


@dataclass(frozen=True, order=True, slots=True)
class Semver:
    major: int
    minor: int
    patch: int
    # A release follows its own pre-releases.
    is_release: bool = True
    pre_release: tuple[tuple[bool, int, str], ...] = ()

    @classmethod
    def of(cls, text: str) -> "Semver":
        if not (match := _SEMVER.fullmatch(text)):
            raise EvaluationError(f"{text!a} is no version of three numbers, such as 8.0.0")
        words = match[4].split(".") if match[4] else []
        order = tuple((not w.isdigit(), int(w) if w.isdigit() else 0, w) for w in words)
        return cls(int(match[1]), int(match[2]), int(match[3]), not words, order)

    def __str__(self) -> str:
        suffix = ".".join(word for *_, word in self.pre_release)
        return f"{self.major}.{self.minor}.{self.patch}{'-' if suffix else ''}{suffix}"


@dataclass(frozen=True, slots=True)
class Maybe:
    """CEL's optional. It holds one value, or none."""

    values: tuple[Any, ...] = ()


class Domains(dict[str, dict[str, Any]]):
    """A device's attributes or capacities. A domain that it lacks reads as an empty one."""

    def __missing__(self, domain: str) -> dict[str, Any]:
        return {}
