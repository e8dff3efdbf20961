"""The ways in which a GPU can be carved into MIG devices."""

from dra_driver.models.base import Model


class Slot(Model):
    """A GPU instance's profile and its place among the GPU's memory slices."""

    profile_id: int
    start: int
    size: int

    @property
    def memory_slices(self) -> range:
        return range(self.start, self.start + self.size)

    def overlaps(self, other: "Slot") -> bool:
        return self.start < other.start + other.size and other.start < self.start + self.size


class MigResources(Model):
    memory_bytes: int | None = None
    multiprocessors: int | None = None
    copy_engines: int | None = None
    decoders: int | None = None
    encoders: int | None = None
    jpeg_engines: int | None = None
    ofa_engines: int | None = None

    def amounts(self) -> dict[str, int]:
        """By field name, without those that are unknown."""
        amounts = {field: getattr(self, field) for field in MigResources.model_fields}
        return {field: amount for field, amount in amounts.items() if amount is not None}


class MigProfile(MigResources):
    name: str  # 1g.5gb, 1g.5gb+me
    id: int
    most_instances: int
    size: int
    starts: tuple[int, ...]

    @property
    def slots(self) -> list[Slot]:
        return [Slot(profile_id=self.id, start=start, size=self.size) for start in self.starts]


class Partitioning(Model):
    """Of a GPU that the plugin may carve. There is none without the gate DynamicMIG."""

    profiles: tuple[MigProfile, ...] = ()  # in NVML's order
    changes_mode: bool = False  # without a reset, so the GPU can also be given out whole
    # The GPU instances that the plugin did not create, even those with no compute instance.
    foreign: tuple[Slot, ...] = ()
