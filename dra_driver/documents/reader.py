"""The objects in a file: Lists are opened, and empty documents left out."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from dra_driver.documents.decoding import decode
from dra_driver.documents.parsing import ParseError, parse
from dra_driver.documents.reasons import FileError, FileReason
from dra_driver.documents.tree import Node, Tree

STDIN = "-"
_SYNTAX_REMEDY = "correct the syntax there or just above"


@dataclass(frozen=True)
class Document:
    root: Node
    # Empty if it has none. The items of a ResourceClaimList and the like take the list's.
    api_version: str
    kind: str


def source_name(name: str) -> str:
    return "<stdin>" if name == STDIN else name


def read_file(name: str) -> Iterator[Document]:
    """Yields the documents before a mistake, and then raises FileError."""
    source = source_name(name)
    try:
        data = sys.stdin.buffer.read() if name == STDIN else Path(name).read_bytes()
    except OSError as error:
        message = f"cannot read it: {error.strerror}"
        remedy = "name a file, or - for standard input"
        raise FileError(source, 0, FileReason.UNREADABLE, message, remedy) from None
    yield from read_bytes(data, source)


def read_bytes(data: bytes, source: str) -> Iterator[Document]:
    try:
        for tree in parse(decode(data)):
            yield from _objects(Node(source, tree))
    except UnicodeDecodeError as error:
        message = f"it begins as {error.encoding}, but is not from byte {error.start} on"
        raise FileError(source, 0, FileReason.UNREADABLE, message, "save it as UTF-8") from None
    except ParseError as error:
        message = f"not valid YAML or JSON: {error}"
        raise FileError(source, error.line, FileReason.SYNTAX, message, _SYNTAX_REMEDY) from None


def read_embedded(node: Node) -> Node:
    """The document that a string holds, as in a ConfigMap. Any other node is returned as it is."""
    if not isinstance(node.value, str):
        return node
    first_line = node.tree.text_line
    text = decode(node.value.encode(errors="replace")) if "\0" not in node.value else node.value
    try:
        trees = [tree for tree in parse(text, first_line or 1) if tree.value is not None]
    except ParseError as error:
        message = f"{node.field} is not valid YAML or JSON: {error}"
        line = error.line if first_line else node.line
        raise FileError(node.source, line, FileReason.SYNTAX, message, _SYNTAX_REMEDY) from None
    tree = trees[0] if trees else Tree(None, node.line)
    return replace(node, tree=tree if first_line else _on_line(tree, node.line))


def _on_line(tree: Tree, line: int) -> Tree:
    children = {key: _on_line(child, line) for key, child in tree.children.items()}
    overrides_line = tree.overrides_line and line
    return replace(
        tree, line=line, children=children, text_line=None, overrides_line=overrides_line
    )


def _objects(node: Node, api_version: str = "", kind: str = "") -> Iterator[Document]:
    api_version, kind = node["apiVersion"].text or api_version, node["kind"].text or kind
    if isinstance(node.value, list):
        for element in node.elements():
            yield from _objects(element)
    elif kind.endswith("List") and "items" in node.entries():
        inherited = () if kind == "List" else (api_version, kind.removesuffix("List"))
        for element in node["items"].elements():
            yield from _objects(element, *inherited)
    elif node.value not in (None, {}):
        yield Document(node, api_version, kind)
