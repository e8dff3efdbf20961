"""The record of one claim on a node: enough to finish preparing it, and to undo it."""

from enum import StrEnum
from functools import cached_property
from typing import Annotated

from pydantic import ConfigDict, Field, StringConstraints

from dra_driver.models.base import Model
from dra_driver.models.claims import AllocatedDevice, ClaimRef
from dra_driver.models.partitions import Slot
from dra_driver.models.shapes import Shape, parse_name

# Ids become parts of paths and of object names.
ID_PATTERN = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
Id = Annotated[str, StringConstraints(pattern=f"^{ID_PATTERN}$")]


class Stored(Model):
    """Keeps a later release's fields, so that they survive a rollback."""

    model_config = ConfigDict(extra="allow")


class Phase(StrEnum):
    PREPARING = "Preparing"
    PREPARED = "Prepared"
    RELEASING = "Releasing"


class Limits(Stored):
    thread_percentage: int | None = None
    memory_mib: dict[str, int] = Field(default_factory=dict)  # by device UUID


class Daemon(Stored):
    """One MPS control daemon."""

    id: Id
    uuids: tuple[str, ...] = ()  # sorted; its CUDA_VISIBLE_DEVICES
    limits: Limits = Limits()
    multi_user: bool = False
    shm_mib: int = 64
    shared: bool = False  # among claims: it starts with the first, and stops after the last


class Share(Stored):
    """What a request holds of a shared device, and the limits of its containers."""

    memory_mib: int = 0
    compute: int = 0
    limits: Limits = Limits()


class GpuSetting(Stored):
    """What the claim changes on one GPU."""

    uuid: str
    compute_mode: int
    previous_compute_mode: int = 0
    time_slice: int = 0


class MigMode(Stored):
    """The MIG mode that the claim needs of a GPU which can change it."""

    uuid: str
    enabled: bool
    previous: bool  # before the first of the claims that hold the GPU now


class Adoption(Stored):
    """Marks a claim whose CDI spec and MPS daemons were made by NVIDIA's driver."""

    daemon_ids: tuple[Id, ...] = ()


class PreparedDevice(Stored):
    allocation: AllocatedDevice
    uuid: str
    gpu_uuid: str  # the parent's, for a MIG device
    cdi_name: str
    daemon_id: Id | None = None
    share: Share | None = None
    slot: Slot | None = None  # of the GPU instance that is carved for it
    adopted_cdi_ids: tuple[str, ...] | None = None

    @cached_property
    def shape(self) -> Shape | None:
        return parse_name(self.allocation.device)[1]


class PreparedClaim(Stored):
    ref: ClaimRef
    boot_id: str
    phase: Phase
    devices: tuple[PreparedDevice, ...] = ()
    daemons: tuple[Daemon, ...] = ()
    settings: tuple[GpuSetting, ...] = ()
    mig_modes: tuple[MigMode, ...] = ()
    # Pieced together from what was found on the node: good for undoing, not for repairing.
    salvaged: bool = False
    adopted: Adoption | None = None

    @cached_property
    def held_gpus(self) -> frozenset[str]:
        return frozenset(d.gpu_uuid for d in self.devices if not d.allocation.admin_access)

    @property
    def instances(self) -> list[tuple[str, Slot]]:
        """The GPU instances that the claim owns, each with its GPU's UUID."""
        return [(device.gpu_uuid, device.slot) for device in self.devices if device.slot]

    @property
    def reshaped_gpus(self) -> set[str]:
        return {uuid for uuid, _ in self.instances} | {mode.uuid for mode in self.mig_modes}

    @property
    def has_effects(self) -> bool:
        return bool(self.daemons or self.settings or self.reshaped_gpus or self.adopted)

    def in_phase(self, phase: Phase) -> "PreparedClaim":
        return self.model_copy(update={"phase": phase})
