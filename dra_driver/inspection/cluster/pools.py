"""The devices on offer, as the scheduler reads them from ResourceSlices."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from sys import intern
from typing import Any

from dra_driver.cel.values import Domains, Quantity, Semver
from dra_driver.inspection.cluster.taints import Json, Taint, read_taints
from dra_driver.models.quantity import parse_quantity
from dra_driver.names import DRIVER_NAME, PLACEHOLDER

CounterName = tuple[str, str]  # the set, and the counter in it

# A cluster has very many devices, and very few distinct amounts and versions.
_amount = lru_cache(maxsize=4096)(parse_quantity)
_version = lru_cache(maxsize=256)(Semver.of)


@dataclass(frozen=True, slots=True)
class Capacity:
    total: int
    default: int | None = None
    least: int = 0
    most: int | None = None
    step: int = 1
    choices: tuple[int, ...] = ()

    @property
    def largest(self) -> int:
        """That one request can be given."""
        return min(self.total, max(self.choices, default=self.most or self.total))

    def cost(self, asked: int | None) -> int:
        """What a share that asks for this is charged."""
        if asked is None:
            return self.total if self.default is None else self.default
        if self.choices:
            return min((each for each in self.choices if each >= asked), default=asked)
        steps = max(0, -((self.least - asked) // self.step))
        return self.least + steps * self.step


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Offer:
    node: str
    name: str
    attributes: Domains
    capacity: dict[str, Capacity]
    takes_shares: bool = False
    taints: tuple[Taint, ...] = ()
    counters: dict[CounterName, int] = field(default_factory=dict)  # what it consumes

    def attribute(self, name: str) -> Any:
        """None if it has none. A name with no domain is this driver's."""
        domain, _, name = name.rpartition("/")
        return self.attributes[domain or DRIVER_NAME].get(name)

    def as_variables(self) -> dict[str, Any]:
        """What a selector sees."""
        amounts = ((name, Quantity(each.total)) for name, each in self.capacity.items())
        device = {
            "driver": DRIVER_NAME,
            "attributes": self.attributes,
            "capacity": _by_domain(amounts),
            "allowMultipleAllocations": self.takes_shares,
        }
        return {"device": device}


@dataclass
class Pool:
    """One node's devices, by name, in the order in which the scheduler tries them."""

    generation: int = 0
    offers: dict[str, Offer] = field(default_factory=dict)
    counters: dict[CounterName, int] = field(default_factory=dict)
    placeholder: Offer | None = None  # one of the devices that are no GPU


def read_pools(slices: Iterable[Json]) -> dict[str, Pool]:
    """By node. Only a pool's latest generation counts."""
    pools: dict[str, Pool] = {}
    for spec in (each["spec"] for each in slices):
        node, generation = spec["pool"]["name"], spec["pool"]["generation"]
        if node not in pools or pools[node].generation < generation:
            pools[node] = Pool(generation)
        if (pool := pools[node]).generation == generation:
            for device in spec.get("devices") or ():
                if not device["name"].startswith(PLACEHOLDER):
                    pool.offers[device["name"]] = _read_offer(node, device)
                elif pool.placeholder is None:
                    pool.placeholder = _read_offer(node, device)
            pool.counters |= _read_counters(spec.get("sharedCounters"), "name")
    return pools


def _read_offer(node: str, device: Json) -> Offer:
    fields = device.get("basic") or device
    attributes = (fields.get("attributes") or {}).items()
    capacities = (fields.get("capacity") or {}).items()
    return Offer(
        node=node,
        name=device["name"],
        attributes=_by_domain((name, _read_attribute(value)) for name, value in attributes),
        capacity={intern(name): _read_capacity(each) for name, each in capacities},
        takes_shares=bool(fields.get("allowMultipleAllocations")),
        taints=read_taints(fields),
        counters=_read_counters(fields.get("consumesCounters"), "counterSet"),
    )


def _by_domain(entries: Iterable[tuple[str, Any]]) -> Domains:
    domains = Domains()
    for qualified, value in entries:
        domain, _, name = qualified.rpartition("/")
        domains.setdefault(intern(domain or DRIVER_NAME), {})[intern(name)] = value
    return domains


def _read_attribute(typed: Json) -> Any:
    if typed.get("version"):
        return _version(typed["version"])
    value = next((each for each in typed.values() if each is not None), None)
    return intern(value) if isinstance(value, str) else value


def _read_capacity(capacity: Json) -> Capacity:
    policy = capacity.get("requestPolicy") or {}
    bounds = {key: _amount(value) for key, value in (policy.get("validRange") or {}).items()}
    return Capacity(
        total=_amount(capacity["value"]),
        default=None if policy.get("default") is None else _amount(policy["default"]),
        least=bounds.get("min", 0),
        most=bounds.get("max"),
        step=bounds.get("step") or 1,
        choices=tuple(map(_amount, policy.get("validValues") or ())),
    )


def _read_counters(sets: list[Json] | None, key: str) -> dict[CounterName, int]:
    return {
        (intern(each[key]), intern(name)): _amount(counter["value"])
        for each in sets or ()
        for name, counter in (each.get("counters") or {}).items()
    }
