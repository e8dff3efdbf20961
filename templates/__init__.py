"""The objects that the plugin creates for an MPS control daemon, as YAML."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import yaml


def render(file_name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return dict(_fill(_load(file_name), values))


@cache
def _load(file_name: str) -> Any:
    return yaml.safe_load(files(__name__).joinpath(file_name).read_text())


def _fill(node: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(node, dict):
        filled = ((key, _fill(value, values)) for key, value in node.items())
        return {key: value for key, value in filled if value is not None}
    if isinstance(node, list):
        return [_fill(item, values) for item in node]
    if isinstance(node, str) and node.startswith("${"):
        return values[node[2:-1]]
    return node
