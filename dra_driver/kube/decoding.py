"""Reads the API server's JSON, which holds a claim's config just as any tenant wrote it."""

import json
import re
from typing import Any

_KEPT_DEPTH = 64
_KEPT_DIGITS = 64
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]|\\.)*"|[\[\]{}]')


def decode(data: bytes) -> Any:
    """What Python cannot read costs that value alone, and not the list that it came in."""
    try:
        return json.loads(data)
    except (RecursionError, ValueError):
        return json.loads(_pruned(data).decode(errors="replace"), parse_int=_integer)


def _integer(digits: str) -> int | None:
    return int(digits) if len(digits) <= _KEPT_DIGITS else None


def _pruned(data: bytes) -> bytes:
    kept, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(data):
        if token[0] in (b"[", b"{"):
            depth += 1
            if depth == _KEPT_DEPTH + 1:
                kept += [data[start : token.start()], b"null"]
        elif token[0] in (b"]", b"}"):
            if depth == _KEPT_DEPTH + 1:
                start = token.end()
            depth -= 1
    return b"".join([*kept, data[start:]])
