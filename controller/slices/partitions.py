"""A carvable GPU as partitionable devices: every placement, all drawing on one counter set."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from controller.slices.devices import canonical_quantity
from dra_driver.kube.client import Json
from dra_driver.models.inventory import Device, Fault, Gpu
from dra_driver.models.partitions import MigProfile, Partitioning, Slot

# From Kubernetes 1.35.
_MOST_DEVICES_WITH_COUNTERS = 64
_MOST_COUNTER_SETS = 8
# Before it, for the one slice that must hold a counter set and all its devices.
_MOST_DEVICES = 128
_MOST_CONSUMED_COUNTERS = 1024


@dataclass(frozen=True)
class Offer:
    device: Device
    faults: tuple[Fault, ...]  # to become taints
    consumes: Json  # an entry of consumesCounters


@dataclass(frozen=True)
class Partitions:
    static: tuple[Device, ...]  # foreign MIG devices, which are published like any other
    counter_set: Json  # of no use without offers
    offers: tuple[Offer, ...]  # in the order in which the scheduler is to try them


@dataclass(frozen=True)
class SliceContent:
    devices: tuple[Json, ...] = ()
    counter_sets: tuple[Json, ...] = ()


def plan_partitions(
    gpu: Gpu, faults: Sequence[Fault], *, use_taints: bool, allocated: Collection[str] = ()
) -> Partitions | None:
    """None for a GPU that cannot be carved. `allocated` has the names that claims hold."""
    if gpu.partitioning is None:
        return None
    budget = _Budget(gpu.partitioning)
    candidates = _best_first(gpu.placements, gpu.partitioning)
    if gpu.can_be_whole:
        candidates.append(gpu.whole)
    faults_of = {it.name: tuple(f for f in faults if f.affects(it)) for it in candidates}
    listed = [it for it in candidates if use_taints or not faults_of[it.name]]
    # The scheduler counts only what is listed, so the room of the rest is taken out here.
    taken = list(gpu.partitioning.foreign)
    unlisted = set(allocated) - {it.name for it in listed}
    for profile in gpu.partitioning.profiles if unlisted else ():
        for slot in profile.slots:
            if slot not in taken and gpu.placement(profile, slot).name in unlisted:
                taken.append(slot)
    left = Counter() if gpu.name in unlisted else budget.left_beside(taken)
    name = f"{gpu.name}-counter-set"
    offers = []
    for device in listed:
        cost = budget.cost(device.mig.slot) if device.mig else budget.total
        if cost <= left:
            consumes = {"counterSet": name, "counters": _quantities(cost)}
            offers.append(Offer(device, faults_of[device.name], consumes))
    static = (it for it in gpu.devices if it.mig and not it.mig.carved)
    return Partitions(tuple(static), {"name": name, "counters": _quantities(left)}, tuple(offers))


def pack(
    gpus: Iterable[tuple[Json, Sequence[Json]]], *, counters_apart: bool
) -> list[SliceContent]:
    """Slices for each GPU's counter set and described offers.

    Up to Kubernetes 1.34 a counter set must be in the slice of its devices. From 1.35 it must not,
    which is `counters_apart`. A GPU has a slice to itself, as only there does order always count.
    """
    carvable = [(counter_set, tuple(devices)) for counter_set, devices in gpus if devices]
    if not counters_apart:
        return [SliceContent(_that_fit(devices), (counters,)) for counters, devices in carvable]
    counter_sets = tuple(counter_set for counter_set, _ in carvable)
    return [
        SliceContent(devices=batch)
        for _, devices in carvable
        for batch in _batches(devices, _MOST_DEVICES_WITH_COUNTERS)
    ] + [SliceContent(counter_sets=batch) for batch in _batches(counter_sets, _MOST_COUNTER_SETS)]


class _Budget:
    """The counters have the names that NVIDIA's driver gives them."""

    def __init__(self, partitioning: Partitioning) -> None:
        self._costs = {profile.id: _engines(profile) for profile in partitioning.profiles}
        self.total: Counter[str] = Counter()
        for profile in partitioning.profiles:
            for slot in profile.slots:
                self.total |= self.cost(slot)
        for profile in partitioning.profiles:
            cost = self._costs[profile.id]
            bounds = (self.total[name] // amount for name, amount in cost.items())
            # Mostly its places or its engines already limit a profile to NVML's figure.
            if profile.most_instances < min([len(profile.starts), *bounds]):
                cost[f"profile-{profile.id}"] = 1
                self.total[f"profile-{profile.id}"] = profile.most_instances

    def cost(self, slot: Slot) -> Counter[str]:
        slices = Counter(f"memory-slice-{index}" for index in slot.memory_slices)
        return self._costs.get(slot.profile_id, Counter()) + slices

    def left_beside(self, slots: Iterable[Slot]) -> Counter[str]:
        return self.total - sum(map(self.cost, slots), Counter())


def _engines(profile: MigProfile) -> Counter[str]:
    amounts = profile.amounts().items()
    return +Counter({name.removesuffix("_bytes").replace("_", "-"): n for name, n in amounts})


def _best_first(placements: list[Device], partitioning: Partitioning) -> list[Device]:
    """The smallest profile first, and of one profile the place that is least in others' way.

    A place is dearer the fewer alternatives the placements that it blocks have. On an A100 that
    keeps the first half, the only place for 4g.20gb, until last.
    """
    profiles = {profile.id: profile for profile in partitioning.profiles}
    slots = [device.mig.slot for device in placements if device.mig]
    places = Counter(slot.profile_id for slot in slots)

    def rank(device: Device) -> tuple[float, ...]:
        assert device.mig
        slot = device.mig.slot
        profile = profiles[slot.profile_id]
        blocked = (other for other in slots if other.size >= slot.size and other.overlaps(slot))
        return (
            profile.size,
            profile.multiprocessors or 0,
            -profile.most_instances,  # +me, of which there is one, after the plain profile
            profile.id,
            round(sum(other.size / places[other.profile_id] for other in blocked), 6),
            -slot.start,
        )

    return sorted(placements, key=rank)


def _quantities(amounts: Counter[str]) -> Json:
    return {name: {"value": canonical_quantity(amounts[name])} for name in sorted(amounts)}


def _that_fit(devices: tuple[Json, ...]) -> tuple[Json, ...]:
    """No GPU of today needs this. It gives up small placements, of which there are most."""
    sizes = [len(device["consumesCounters"][0]["counters"]) for device in devices]
    first = max(0, len(devices) - _MOST_DEVICES)
    while sum(sizes[first:]) > _MOST_CONSUMED_COUNTERS:
        first += 1
    return devices[first:]


def _batches(items: tuple[Json, ...], size: int) -> list[tuple[Json, ...]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
