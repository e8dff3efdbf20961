"""From YAML or JSON text to trees, one for each document."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import yaml

from dra_driver.documents.scalars import as_key, resolve
from dra_driver.documents.tree import Key, Tree

_MAX_DEPTH = 100
_MAX_VALUES = 1_000_000
# Go's parser is a port of libyaml, which takes tabs in places where pure PyYAML does not.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|[][{}\n]|[^][{}\s,:"]+')
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff\ud800-\udfff]")
_JSON_SPACE = re.compile(r"[ \t\n]*")

_Event = tuple[Any, int]  # a PyYAML event, and its line


class ParseError(Exception):
    def __init__(self, line: int, text: str) -> None:
        super().__init__(text)
        self.line = line


def parse(text: str, first_line: int = 1) -> Iterator[Tree]:
    """Yields the documents before a mistake, and then raises ParseError."""
    events = (_json_events if _is_json(text) else _yaml_events)(text, first_line)
    for event, line in events:
        if isinstance(event, yaml.NodeEvent):
            yield _Builder(events).build(event, line)


def _is_json(text: str) -> bool:
    """One value or several in a row, as jq prints them."""
    if not text.lstrip().startswith(("{", "[")):
        return False
    decoder, position = json.JSONDecoder(), 0
    try:
        while (space := _JSON_SPACE.match(text, position)) and space.end() < len(text):
            _, position = decoder.raw_decode(text, space.end())
    except (ValueError, RecursionError):
        return False
    return True


def _json_events(text: str, line: int) -> Iterator[_Event]:
    brackets = {
        "{": yaml.MappingStartEvent(None, None, True),
        "[": yaml.SequenceStartEvent(None, None, True),
        "}": yaml.MappingEndEvent(),
        "]": yaml.SequenceEndEvent(),
    }
    for token in _JSON_TOKEN.findall(text):
        if token == "\n":
            line += 1
        elif token in brackets:
            yield brackets[token], line
        elif token.startswith('"'):
            yield yaml.ScalarEvent(None, None, (False, True), json.loads(token)), line
        else:
            yield yaml.ScalarEvent(None, None, (True, False), token), line


def _yaml_events(text: str, first_line: int) -> Iterator[_Event]:
    if control := _CONTROL.search(text):
        line = first_line + text.count("\n", 0, control.start())
        raise ParseError(line, f"found the control character U+{ord(control[0]):04X}")
    try:
        for event in yaml.parse(text, _LOADER):
            yield event, first_line + (event.start_mark.line if event.start_mark else 0)
    except yaml.MarkedYAMLError as error:
        index = error.problem_mark.line if error.problem_mark else 0
        cause = f"{error.problem}"
        if error.context_mark and error.context_mark.line != index:
            cause += f" {error.context} that begins on line {first_line + error.context_mark.line}"
        raise ParseError(first_line + index, cause + _hint(text, index)) from None


def _hint(text: str, index: int) -> str:
    before, line = ["", "", *text.split("\n")[: index + 1]][-2:]
    if line.lstrip().startswith("```"):
        return " (remove the Markdown fence)"
    if re.search(r"(?m)^\s*/[/*]", "\n".join(text.split("\n")[: index + 1])):
        return " (a comment begins with #, and JSON has none)"
    if ":\xa0" in before + line:
        return " (a non-breaking space follows a colon)"
    if re.match(r" *\t", line):
        return " (the line is indented with a tab)"
    if re.match(r" *\xa0", line):
        return " (the line is indented with non-breaking spaces)"
    return " (render a Helm template first)" if "{{" in line else ""


class _Builder:
    """Builds one document, to which its anchors are confined."""

    def __init__(self, events: Iterator[_Event]) -> None:
        self._events = events
        self._anchors: dict[str, Tree] = {}

    def build(self, event: Any, line: int, depth: int = 0) -> Tree:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise ParseError(line, f"the alias *{event.anchor} follows no such anchor")
            tree = replace(self._anchors[event.anchor], line=line)
        elif isinstance(event, yaml.ScalarEvent):
            tree = _scalar(event, line)
        elif depth >= _MAX_DEPTH:
            raise ParseError(line, f"it is nested over {_MAX_DEPTH} levels deep")
        elif isinstance(event, yaml.SequenceStartEvent):
            items = self._contents(depth)
            tree = _container([item.value for item in items], line, dict(enumerate(items)))
        else:
            children = _entries(self._contents(depth))
            tree = _container({key: tree.value for key, tree in children.items()}, line, children)
        if tree.size > _MAX_VALUES or depth + tree.depth > _MAX_DEPTH + 1:
            raise ParseError(line, "it is too large once its aliases are written out")
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self._anchors[event.anchor] = tree
        return tree

    def _contents(self, depth: int) -> list[Tree]:
        contents = []
        for event, line in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                break
            contents.append(self.build(event, line, depth + 1))
        return contents


def _scalar(event: yaml.ScalarEvent, line: int) -> Tree:
    typed = (event.tag or "").rpartition(":")[2] in ("int", "float", "bool", "null")
    value = resolve(event.value) if event.implicit[0] or typed else event.value
    return Tree(value, line, text_line=line + 1 if event.style == "|" else None)


def _container(value: object, line: int, children: dict[Key, Tree]) -> Tree:
    size = 1 + sum(child.size for child in children.values())
    depth = 1 + max((child.depth for child in children.values()), default=0)
    return Tree(value, line, children, size=size, depth=depth)


def _entries(contents: list[Tree]) -> dict[Key, Tree]:
    """As in Go, the later of two entries wins, even if a merge brought it."""
    children: dict[Key, Tree] = {}
    written: dict[str, int] = {}
    for key, tree in zip(contents[::2], contents[1::2], strict=True):
        if isinstance(key.value, dict | list):
            raise ParseError(key.line, "a key is a map or a list (render a Helm template first)")
        if key.value == "<<":
            merged = list(tree.children.values()) if isinstance(tree.value, list) else [tree]
            if not all(isinstance(each.value, dict) for each in merged):
                raise ParseError(key.line, "<< can merge only maps")
            for each in reversed(merged):
                children.update(each.children)
        else:
            name = as_key(key.value)
            children[name] = replace(tree, line=key.line, overrides_line=written.get(name))
            written[name] = key.line
    return children
