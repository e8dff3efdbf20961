"""Whether one node can serve all of a pod's requests at once."""

from collections.abc import Sequence
from dataclasses import dataclass

from dra_driver.inspection.cluster.claims import Constraint, Request
from dra_driver.inspection.cluster.pools import Offer
from dra_driver.inspection.explain.scheduling.room import Room, cost_of, is_tainted_for

_MOST_STEPS = 20_000


@dataclass(frozen=True)
class Want:
    """A request, or one choice of it, with the devices of one node that it matches."""

    request: Request
    offers: Sequence[Offer]

    @property
    def count(self) -> int:
        return self.request.count or max(1, len(self.offers))


class _TooHard(Exception):
    pass


def can_allocate(
    wants: Sequence[Sequence[Want]], constraints: Sequence[Constraint], room: Room
) -> bool | None:
    """One choice of each of `wants` is needed. None if there are too many ways to try."""
    try:
        return _Search(wants, constraints, room).serve(0)
    except (_TooHard, RecursionError):
        return None


class _Search:
    def __init__(
        self, wants: Sequence[Sequence[Want]], constraints: Sequence[Constraint], room: Room
    ) -> None:
        self._wants, self._constraints, self._room = wants, constraints, room
        self._picked: list[tuple[Request, Offer]] = []
        self._steps = 0

    def serve(self, index: int) -> bool:
        return index == len(self._wants) or any(
            self._pick(index, want.request, want.offers, want.count) for want in self._wants[index]
        )

    def _pick(self, index: int, request: Request, offers: Sequence[Offer], count: int) -> bool:
        if count == 0:
            return self.serve(index + 1)
        self._steps += len(offers)
        if self._steps > _MOST_STEPS:
            raise _TooHard
        usable = [offer for offer in offers if self._allows(request, offer)]
        for position, offer in enumerate(usable[: max(0, len(usable) - count + 1)]):
            cost = cost_of(offer, request)
            self._picked.append((request, offer))
            self._room.used.update(cost)
            try:
                if self._pick(index, request, usable[position + 1 :], count - 1):
                    return True
            finally:
                self._room.used.subtract(cost)
                self._picked.pop()
        return False

    def _allows(self, request: Request, offer: Offer) -> bool:
        if is_tainted_for(offer, request) or self._room.lacking(cost_of(offer, request)):
            return False
        return all(self._meets(it, offer) for it in self._constraints if it.covers(request))

    def _meets(self, constraint: Constraint, offer: Offer) -> bool:
        name = constraint.attribute
        earlier = {it.attribute(name) for request, it in self._picked if constraint.covers(request)}
        if (value := offer.attribute(name)) is None:
            return False
        return value not in earlier if constraint.distinct else earlier <= {value}
