"""The fewest writes that turn a node's stored slices into the wanted ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from controller.slices.pool import Slice
from controller.slices.stored import StoredSlice


@dataclass(frozen=True, kw_only=True)
class Changes:
    """To be made in the order of the fields.

    The scheduler reads only a pool's highest generation, so the first write takes every older
    slice out of use, and no device is ever on offer twice.
    """

    generation: int = 0
    replace: tuple[tuple[StoredSlice, Slice], ...] = ()
    create: tuple[Slice, ...] = ()
    delete: tuple[StoredSlice, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.replace or self.create or self.delete)


def plan_changes(
    wanted: Sequence[Slice], stored: Sequence[StoredSlice], stored_as: Mapping[str, str]
) -> Changes:
    """`stored_as` maps the digest of what was sent to that of what the server made of it."""
    by_name = {it.name: it for it in wanted}
    # A slice cannot move to another pool, and the generations of another say nothing about ours.
    strays = tuple(it for it in stored if it.pool_name != it.node_name)
    if strays:
        return Changes(delete=strays)

    def is_wanted(old: StoredSlice) -> bool:
        new = by_name.get(old.name)
        if new is None or not old.ours:
            return False
        return old.digest in (new.digest, stored_as.get(new.digest))

    generation = max((it.generation for it in stored), default=1)
    # If all of the newest generation is right, it only needs finishing.
    if not all(is_wanted(it) for it in stored if it.generation == generation):
        generation += 1
    stored_names = {it.name for it in stored}
    return Changes(
        generation=generation,
        replace=tuple(
            (it, by_name[it.name])
            for it in stored
            if it.name in by_name and it.generation != generation
        ),
        create=tuple(it for it in wanted if it.name not in stored_names),
        delete=tuple(it for it in stored if it.name not in by_name),
    )
