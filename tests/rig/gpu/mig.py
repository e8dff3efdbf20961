"""An operator's changes to a simulated GPU's MIG instances, under the hardware's rules."""

import uuid
from typing import NamedTuple

from tests.rig.gpu import state
from tests.rig.gpu.presets import MigProfile

# GPU instances are numbered as the nodes of a binary tree over the eight memory slices.
_FIRST_ID_BY_SIZE = {8: 0, 4: 1, 2: 3, 1: 7}


class HardwareRefusal(Exception):
    """Real hardware would not do this."""


class Instance(NamedTuple):
    gpu_instance_id: int
    compute_instance_id: int  # -1 for a GPU instance that has none
    profile_id: int
    start: int
    compute_slices: int
    through_nvml: int  # 0 for an operator's
    uuid: str


def write_profiles(folder, profiles):
    rows = [(*p[1:-1], sum(1 << start for start in p.starts), "MIG", p.name) for p in profiles]
    state.write_rows(folder / "profiles", rows)


def read_profiles(folder):
    return [
        MigProfile(name, *map(int, numbers), tuple(s for s in range(8) if int(mask) >> s & 1))
        for *numbers, mask, _, name in state.read_rows(folder / "profiles")
    ]


def read_instances(folder):
    rows = state.read_rows(folder / "instances")
    return [Instance(*map(int, numbers), name) for *numbers, name in rows]


def add_instance(folder, shape, compute_slices=None):
    """Add a GPU instance such as "1g.5gb" or "1g.5gb@6", and return its compute instances."""
    name, _, wanted_start = shape.partition("@")
    profiles = {profile.id: profile for profile in read_profiles(folder)}
    profile = next((p for p in profiles.values() if p.name == name), None)
    if profile is None:
        raise HardwareRefusal(f"this GPU has no MIG profile {name}")
    if compute_slices is None:
        compute_slices = [profile.slices]
    if sum(compute_slices) > profile.slices:
        raise HardwareRefusal(f"{name} has only {profile.slices} compute slices")
    gpu_uuid = state.read_facts(folder)["uuid"]
    with state.editing(folder):
        existing = read_instances(folder)
        placed = {(instance.start, profiles[instance.profile_id]) for instance in existing}
        starts = _free_starts(profile, placed)
        start = next((s for s in starts if wanted_start in ("", str(s))), None)
        if start is None:
            raise HardwareRefusal(f"there is no room for {shape}")
        number = _FIRST_ID_BY_SIZE[profile.size] + start // profile.size
        added = []
        for position, slices in enumerate(compute_slices):
            # As on hardware, the same instance gets the same UUID when it is made again.
            own = uuid.uuid5(uuid.NAMESPACE_OID, f"{gpu_uuid}/{name}/{start}/{position}/{slices}")
            added.append(Instance(number, position, profile.id, start, slices, 0, f"MIG-{own}"))
        empty = Instance(number, -1, profile.id, start, 0, 0, "-")
        state.write_rows(folder / "instances", existing + (added or [empty]))
    return added


def gpu_instances(folder):
    names = {profile.id: profile.name for profile in read_profiles(folder)}
    placed = {(instance.start, names[instance.profile_id]) for instance in read_instances(folder)}
    return [f"{name}@{start}" for start, name in sorted(placed)]


def remove_instances(folder, condition):
    with state.editing(folder):
        kept = [instance for instance in read_instances(folder) if not condition(instance)]
        state.write_rows(folder / "instances", kept)


def _free_starts(profile, placed):
    if sum(other == profile for _, other in placed) >= profile.most_instances:
        return []
    if sum(other.slices for _, other in placed) + profile.slices > 7:
        return []
    taken = {s for start, other in placed for s in range(start, start + other.size)}
    return [s for s in profile.starts if taken.isdisjoint(range(s, s + profile.size))]
