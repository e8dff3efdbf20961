"""Values that remember where in a file they stood."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Key = str | int


@dataclass(frozen=True)
class Tree:
    value: Any
    line: int  # of its key, if it has one
    children: Mapping[Key, "Tree"] = field(default_factory=dict)
    text_line: int | None = None  # where a `|` block, which keeps its lines, begins
    overrides_line: int | None = None  # where its map had the same key before
    size: int = 1  # values in it, with aliases written out
    depth: int = 0


@dataclass(frozen=True)
class Node:
    """A place in a document. Any key can be asked of any node: what is not there is None."""

    source: str
    tree: Tree
    path: tuple[Key, ...] = ()

    @property
    def value(self) -> Any:
        return self.tree.value

    @property
    def line(self) -> int:
        return self.tree.line

    @property
    def text(self) -> str:
        """The value if it is a string, and otherwise empty."""
        return self.value if isinstance(self.value, str) else ""

    @property
    def field(self) -> str:
        return "".join(map(_step, self.path)).removeprefix(".")

    def __getitem__(self, key: Key) -> "Node":
        tree = self.tree.children.get(key) or Tree(None, self.line)
        return replace(self, tree=tree, path=(*self.path, key))

    def at(self, *path: Key) -> "Node":
        return self[path[0]].at(*path[1:]) if path else self

    def entries(self) -> dict[str, "Node"]:
        """Empty unless this is a map."""
        return {key: self[key] for key in self.value} if isinstance(self.value, dict) else {}

    def elements(self) -> list["Node"]:
        """Empty unless this is a list."""
        return [self[key] for key in self.tree.children] if isinstance(self.value, list) else []

    def repeated_keys(self) -> Iterator["Node"]:
        """Every entry within that silently replaced an earlier one."""
        for key in self.tree.children:
            if self[key].tree.overrides_line is not None:
                yield self[key]
            yield from self[key].repeated_keys()


def _step(key: Key) -> str:
    if isinstance(key, str) and re.fullmatch(r"[\w-]{1,80}", key, re.ASCII):
        return f".{key}"
    return f"[{json.dumps(key if isinstance(key, int) else key[:80])}]"
