"""Taints and tolerations, which work alike on nodes and on devices."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Taint:
    key: str
    value: str
    effect: str

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"

    def is_tolerated(self, tolerations: Iterable[Json]) -> bool:
        return any(
            (each.get("key") or self.key) == self.key
            and (each.get("effect") or self.effect) == self.effect
            and (each.get("operator") == "Exists" or (each.get("value") or "") == self.value)
            for each in tolerations
        )


def read_taints(holder: Json) -> tuple[Taint, ...]:
    """Those that keep new pods away."""
    return tuple(
        Taint(each["key"], each.get("value") or "", each["effect"])
        for each in holder.get("taints") or ()
        if each["effect"] in ("NoSchedule", "NoExecute")
    )
