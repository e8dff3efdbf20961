"""Runs a parsed selector, as the scheduler does."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from dra_driver.cel.functions import apply, mismatch
from dra_driver.cel.library import MACROS
from dra_driver.cel.parser import Expression
from dra_driver.cel.values import Domains, EvaluationError, Maybe, MissingKey, Unsupported

Variables = Mapping[str, Any]


def holds(tree: Expression, variables: Variables) -> bool:
    """Raises EvaluationError or Unsupported."""
    result = evaluate(tree, variables)
    if not isinstance(result, bool):
        raise EvaluationError(f"it gives {result!a}, and not true or false")
    return result


def evaluate(tree: Expression, variables: Variables) -> Any:
    if tree.form not in _FORMS:
        raise Unsupported(f"a literal of type {tree.form}")
    return _FORMS[tree.form](tree, variables)


def _name(tree: Expression, variables: Variables) -> Any:
    if tree.text not in variables:
        raise Unsupported(tree.text)
    return variables[tree.text]


def _integer(tree: Expression, _: Variables) -> int:
    digits = tree.text.lower().removesuffix("u")
    return int(digits, 16 if digits.startswith("0x") else 10)


def _member(tree: Expression, variables: Variables) -> Any:
    owner = evaluate(tree.parts[0], variables)
    key = tree.text if tree.form == "field" else evaluate(tree.parts[1], variables)
    if isinstance(owner, Maybe):
        return _look_up(owner.values[0], key) if owner.values else owner
    found = _look_up(owner, key)
    if (tree.form, tree.text) == ("index", "?"):
        return found
    if not found.values:
        raise MissingKey(key)
    return found.values[0]


def _look_up(owner: Any, key: Any) -> Maybe:
    if isinstance(owner, dict) and isinstance(key, str | int):
        entries: dict[Any, Any] = owner
        return Maybe((entries[key],) if key in entries or isinstance(owner, Domains) else ())
    if isinstance(owner, list) and type(key) is int:
        return Maybe((owner[key],) if 0 <= key < len(owner) else ())
    raise mismatch("a lookup", owner, key)


def _operator(tree: Expression, variables: Variables) -> Any:
    if tree.text in ("&&", "||"):
        return _any_is(tree.text == "||", (partial(holds, it, variables) for it in tree.parts))
    return apply(tree.text, *(evaluate(part, variables) for part in tree.parts))


def _any_is(decisive: bool, operands: Iterable[Callable[[], bool]]) -> bool:
    """An operand that decides the result outweighs another's error, whichever comes first."""
    failure: Exception | None = None
    for operand in operands:
        try:
            if operand() == decisive:
                return decisive
        except EvaluationError as error:
            failure = failure or error
        except Unsupported as error:
            failure = error
    if failure:
        raise failure
    return not decisive


def _call(tree: Expression, variables: Variables) -> Any:
    if (tree.form, tree.text, *(it.form for it in tree.parts)) == ("call", "has", "field"):
        owner = evaluate(tree.parts[0].parts[0], variables)
        owners = owner.values if isinstance(owner, Maybe) else (owner,)
        return any(_look_up(each, tree.parts[0].text).values for each in owners)
    if tree.form == "method" and tree.text in MACROS:
        return _macro(tree, variables)
    return apply(tree.text, *(evaluate(part, variables) for part in tree.parts))


def _macro(tree: Expression, variables: Variables) -> Any:
    if tree.text == "bind" and len(tree.parts) == 4:
        _, name, value, body = tree.parts
        return evaluate(body, {**variables, name.text: evaluate(value, variables)})
    if len(tree.parts) != 3 or tree.text not in ("all", "exists", "exists_one", "filter", "map"):
        raise Unsupported(f"{tree.text}()")
    source, name, body = tree.parts
    if not isinstance(items := evaluate(source, variables), list | dict):
        raise mismatch(tree.text, items)
    scopes = [{**variables, name.text: item} for item in items]
    if tree.text in ("all", "exists"):
        return _any_is(tree.text == "exists", (partial(holds, body, scope) for scope in scopes))
    if tree.text == "map":
        return [evaluate(body, scope) for scope in scopes]
    kept = [scope[name.text] for scope in scopes if holds(body, scope)]
    return kept if tree.text == "filter" else len(kept) == 1


def _collection(tree: Expression, variables: Variables) -> Any:
    values = [evaluate(part, variables) for part in tree.parts]
    keys = values[::2] if tree.form == "map" else []
    if any(isinstance(it, Maybe) for it in values) or not {*map(type, keys)} <= {str, int}:
        raise Unsupported(f"that kind of {tree.form}")
    return values if tree.form == "list" else dict(zip(keys, values[1::2], strict=True))


def _choice(tree: Expression, variables: Variables) -> Any:
    condition, chosen, otherwise = tree.parts
    return evaluate(chosen if holds(condition, variables) else otherwise, variables)


_FORMS: dict[str, Callable[[Expression, Variables], Any]] = {
    "string": lambda tree, _: tree.text,
    "bool": lambda tree, _: tree.text == "true",
    "double": lambda tree, _: float(tree.text),
    "int": _integer,
    "name": _name,
    "field": _member,
    "index": _member,
    "operator": _operator,
    "call": _call,
    "method": _call,
    "list": _collection,
    "map": _collection,
    "choice": _choice,
}
