"""Sizes that are legal, but whose unit is surely a slip."""

import re
from collections.abc import Iterator

from dra_driver.documents.remarks import Remark, warning
from dra_driver.documents.tree import Node
from dra_driver.models.quantity import MIB, parse_quantity

# A CUDA context alone takes more than this.
LEAST_GPU_MEMORY_MIB = 128


def amount(node: Node) -> int | None:
    try:
        return parse_quantity(node.value)
    except ValueError:
        return None


def check_memory(node: Node) -> Iterator[Remark]:
    size = amount(node)
    if size is None or size >= LEAST_GPU_MEMORY_MIB * MIB:
        return
    digits = re.match(r"[1-9][0-9]*(?=[A-Za-z]*\Z)", str(node.value))
    likely = (
        digits and f"{digits[0]}{'Gi' if len(digits[0]) < 4 and int(digits[0]) < 200 else 'Mi'}"
    )
    hint = f" (did you mean {likely}?)" if likely else ""
    actual = f"{size // MIB} MiB" if size >= MIB else "under 1 MiB"
    yield warning(node, f"is {node.value}, which is {actual}: too little for CUDA to start{hint}")
