"""What is left on one node, and who has the rest."""

from collections import Counter
from collections.abc import Iterable

from dra_driver.inspection.cluster.claims import Holding, Request
from dra_driver.inspection.cluster.pools import Offer, Pool

# ("device", device, ""), ("capacity", device, capacity) or ("counter", set, counter)
Key = tuple[str, str, str]
Cost = dict[Key, int]


class Room:
    """As for the scheduler, a claim on a device that is no longer listed counts for nothing."""

    def __init__(self, pool: Pool, holdings: Iterable[Holding]) -> None:
        self._pool = pool
        self.used: Counter[Key] = Counter()
        self._holders: dict[Key, list[Holding]] = {}
        for holding in holdings:
            offer = pool.offers.get(holding.allocation.device)
            if offer and not holding.allocation.admin_access:
                # A claim from before the device took shares holds all of it.
                everything = {name: each.total for name, each in offer.capacity.items()}
                is_share = holding.allocation.share_id is not None
                for key, amount in _cost(
                    offer, holding.consumed if is_share else everything
                ).items():
                    self.used[key] += amount
                    self._holders.setdefault(key, []).append(holding)

    def total(self, key: Key) -> int:
        kind, owner, name = key
        if kind == "capacity":
            return self._pool.offers[owner].capacity[name].total
        return self._pool.counters.get((owner, name), 0) if kind == "counter" else 1

    def left(self, key: Key) -> int:
        return max(0, self.total(key) - self.used[key])

    def lacking(self, cost: Cost) -> list[Key]:
        return [key for key, amount in cost.items() if amount > self.left(key)]

    def holders(self, keys: Iterable[Key]) -> list[Holding]:
        return list({id(it): it for key in keys for it in self._holders.get(key, ())}.values())


def cost_of(offer: Offer, request: Request) -> Cost:
    if request.admin_access:
        return {}
    asked = request.capacity
    return _cost(offer, {name: each.cost(asked.get(name)) for name, each in offer.capacity.items()})


def is_tainted_for(offer: Offer, request: Request) -> bool:
    return not all(taint.is_tolerated(request.tolerations) for taint in offer.taints)


def _cost(offer: Offer, share: dict[str, int]) -> Cost:
    if offer.takes_shares:
        return {("capacity", offer.name, it): share[it] for it in share if it in offer.capacity}
    counters = {("counter", *name): amount for name, amount in offer.counters.items()}
    return {("device", offer.name, ""): 1} | counters
