"""What operators, functions and methods do, by the types of their arguments."""

import operator
import re
import string
from collections.abc import Callable
from typing import Any

from dra_driver.cel.values import EvaluationError, Maybe, Quantity, Semver, Unsupported

_Overloads = dict[tuple[object, ...], Callable[..., Any]]
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NUMBERS = [(left, right) for left in (int, float) for right in (int, float)]
_TO_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_TO_UPPER = str.maketrans(string.ascii_lowercase, string.ascii_uppercase)
_TYPE_NAMES = {str: "string", float: "double", dict: "map", Maybe: "optional"}


def apply(name: str, *arguments: Any) -> Any:
    """A method's receiver is its first argument."""
    if name in _OF_ANY_TWO and len(arguments) == 2:
        return _OF_ANY_TWO[name](*arguments)
    types = [dict if isinstance(each, dict) else type(each) for each in arguments]
    if function := _OVERLOADS.get((name, *types)):
        try:
            return function(*arguments)
        except (ValueError, ArithmeticError) as error:
            raise EvaluationError(str(error)) from None
    if name.isidentifier() and name not in _COMPLETE:
        raise Unsupported(f"{name}()")
    raise mismatch(name, *arguments)


def mismatch(name: str, *arguments: Any) -> EvaluationError:
    types = (_TYPE_NAMES.get(type(it), type(it).__name__.lower()) for it in arguments)
    return EvaluationError(f"{name} cannot be applied to {' and '.join(types)}")


def _equal(left: Any, right: Any) -> bool:
    if isinstance(left, Quantity | Semver) and type(left) is not type(right):
        raise mismatch("==", left, right)
    return _is_same(left, right)


def _is_same(left: Any, right: Any) -> bool:
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)


def _is_in(value: Any, container: Any) -> bool:
    if not isinstance(container, list | dict):
        raise mismatch("in", value, container)
    return any(_is_same(value, each) for each in container)


def _or_value(maybe: Any, default: Any) -> Any:
    if not isinstance(maybe, Maybe):
        raise mismatch("orValue", maybe)
    return maybe.values[0] if maybe.values else default


def _value(maybe: Maybe) -> Any:
    if not maybe.values:
        raise EvaluationError("value() is applied to an optional that holds none")
    return maybe.values[0]


def _quotient(left: int, right: int) -> int:
    """Toward zero, where Python's goes down."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _search(text: str, pattern: str) -> re.Match[str] | None:
    if re.search(r"\[:\^?\w+:\]", pattern):
        raise Unsupported("a POSIX character class")
    try:
        return re.search(pattern, text)
    except re.error:
        raise Unsupported(f"the pattern {pattern!a}") from None  # RE2 may well take it


def _parses(parse: Callable[[str], object]) -> Callable[[str], bool]:
    def check(text: str) -> bool:
        try:
            parse(text)
        except EvaluationError:
            return False
        return True

    return check


def _comparisons(kind: type) -> _Overloads:
    return {
        ("compareTo", kind, kind): lambda left, right: (left > right) - (left < right),
        ("isGreaterThan", kind, kind): operator.gt,
        ("isLessThan", kind, kind): operator.lt,
    }


_OF_ANY_TWO: dict[str, Callable[[Any, Any], Any]] = {
    "==": _equal,
    "!=": lambda left, right: not _is_same(left, right),  # never an error, unlike ==
    "in": _is_in,
    "orValue": _or_value,
}
# Every overload of these is below, so other arguments are an error for the scheduler too.
_COMPLETE = ("compareTo", "isGreaterThan", "isLessThan", "contains", "startsWith", "endsWith")
_OVERLOADS: _Overloads = {
    **{
        (symbol, *types): function
        for symbol, function in _ORDERS.items()
        for types in (*_NUMBERS, (str, str), (bool, bool))
    },
    **{("+", kind, kind): operator.add for kind in (int, float, str, list)},
    **{("-", kind, kind): operator.sub for kind in (int, float)},
    **{("*", kind, kind): operator.mul for kind in (int, float)},
    **{("-", kind): operator.neg for kind in (int, float)},
    ("/", int, int): _quotient,
    ("/", float, float): operator.truediv,
    ("%", int, int): lambda left, right: left - right * _quotient(left, right),
    ("!", bool): operator.not_,
    **{("size", kind): len for kind in (str, list, dict)},
    **{("int", kind): int for kind in (int, float, str)},
    **{("double", kind): float for kind in (int, float, str)},
    **{("string", kind): str for kind in (int, str)},
    ("contains", str, str): operator.contains,
    ("startsWith", str, str): str.startswith,
    ("endsWith", str, str): str.endswith,
    ("matches", str, str): lambda text, pattern: bool(_search(text, pattern)),
    ("find", str, str): lambda text, pattern: (_search(text, pattern) or [""])[0],
    ("lowerAscii", str): lambda text: text.translate(_TO_LOWER),
    ("upperAscii", str): lambda text: text.translate(_TO_UPPER),
    ("trim", str): str.strip,
    ("indexOf", str, str): str.find,
    ("lastIndexOf", str, str): str.rfind,
    ("replace", str, str, str): str.replace,
    ("split", str, str): lambda text, separator: text.split(separator) if separator else [*text],
    ("quantity", str): Quantity.of,
    ("isQuantity", str): _parses(Quantity.of),
    ("asInteger", Quantity): lambda quantity: quantity.amount,
    ("asApproximateFloat", Quantity): lambda quantity: float(quantity.amount),
    ("add", Quantity, Quantity): lambda left, right: Quantity(left.amount + right.amount),
    ("sub", Quantity, Quantity): lambda left, right: Quantity(left.amount - right.amount),
    ("semver", str): Semver.of,
    ("isSemver", str): _parses(Semver.of),
    **{(part, Semver): operator.attrgetter(part) for part in ("major", "minor", "patch")},
    **_comparisons(Quantity),
    **_comparisons(Semver),
    ("hasValue", Maybe): lambda maybe: bool(maybe.values),
    ("value", Maybe): _value,
    ("or", Maybe, Maybe): lambda left, right: left if left.values else right,
}
