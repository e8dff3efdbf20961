"""Reads the API server's JSON, in which any tenant can nest a claim's config 5,000 deep."""

import json
import re
from typing import Any

_KEPT_DEPTH = 64
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]|\\.)*"|[\[\]{}]')


def decode(data: bytes) -> Any:
    """Where the nesting is too deep for Python, the deep part alone becomes null."""
    try:
        return json.loads(data)
    except RecursionError:
        return json.loads(_pruned(data))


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
