"""The shapes in which allocated claims hold each node's devices."""

from collections import Counter
from typing import NamedTuple

from dra_driver.kube.client import Json
from dra_driver.models.shapes import Shape, parse_name
from dra_driver.names import DRIVER_NAME


class Holding(NamedTuple):
    pool: str
    device: str  # the GPU's or MIG device's own name
    shape: Shape | None


def read_holdings(claim: Json) -> frozenset[Holding] | None:
    """None for a claim that holds nothing of ours. Admin access holds nothing."""
    allocation = (claim.get("status") or {}).get("allocation") or {}
    holdings = frozenset(
        Holding(result["pool"], *parse_name(result["device"]))
        for result in (allocation.get("devices") or {}).get("results") or ()
        if result["driver"] == DRIVER_NAME and not result.get("adminAccess")
    )
    return holdings or None


class HoldingIndex:
    """One thread updates it, and any may read."""

    def __init__(self) -> None:
        self._by_pool: dict[str, Counter[Holding]] = {}

    def of(self, pool: str) -> frozenset[Holding]:
        return frozenset(self._by_pool.get(pool, ()))

    def update(self, old: frozenset[Holding] | None, new: frozenset[Holding] | None) -> set[str]:
        """Returns the pools in which a shape got its first claim, or lost its last."""
        came, went = new or frozenset(), old or frozenset()
        changed = set()
        for pool in {it.pool for it in came | went}:
            before = self._by_pool.get(pool, Counter())
            after = before + Counter(it for it in came if it.pool == pool)
            after -= Counter(it for it in went if it.pool == pool)
            if after:
                self._by_pool[pool] = after
            else:
                self._by_pool.pop(pool, None)
            if after.keys() != before.keys():
                changed.add(pool)
        return changed
