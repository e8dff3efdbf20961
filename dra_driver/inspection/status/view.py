"""What `status` shows. These are also the fields of its JSON and YAML."""

from typing import Literal

from dra_driver.models.base import Model
from dra_driver.models.shapes import Strategy
from dra_driver.problems import Problem


class Use(Model):
    given: int
    total: int | None = None  # None: unread


class ClaimView(Model):
    namespace: str
    name: str
    pods: tuple[str, ...]
    devices: tuple[str, ...]  # as the allocation names them
    admin_access: bool = False
    memory_bytes: int | None = None
    compute_percent: int | None = None
    # What the claim's own config sets.
    strategy: Strategy | None = None
    process_memory_bytes: int | None = None
    process_compute_percent: int | None = None


class DeviceView(Model):
    """A GPU, or one of its MIG devices."""

    name: str
    model: str | None = None  # the product, or the MIG profile
    uuid: str | None = None
    health: Literal["Healthy", "Unhealthy", "Unknown"]
    faults: tuple[str, ...] = ()
    sharing: Literal["Whole", "MPS", "TimeSlicing", "MIG", "DynamicMIG"]
    policy: str | None = None
    # None where none is given out, as under time-slicing.
    memory_bytes: Use | None = None
    compute_percent: Use | None = None
    parts: Use | None = None
    claims: tuple[ClaimView, ...] = ()
    other_claims: int = 0  # outside the namespace that was asked for
    mig_devices: tuple["DeviceView", ...] = ()

    @property
    def is_in_use(self) -> bool:
        uses = (self.memory_bytes, self.compute_percent, self.parts)
        return any(use and use.given for use in uses) or any(
            device.is_in_use for device in self.mig_devices
        )


class NodeView(Model):
    name: str
    ready: bool | None = None  # None: there is no GpuNode, or it is unread
    driver_version: str | None = None
    problems: tuple[Problem, ...] = ()
    notices: tuple[Problem, ...] = ()
    gpus: tuple[DeviceView, ...] = ()


class PendingPod(Model):
    namespace: str
    name: str
    node: str | None = None


class StatusView(Model):
    nodes: tuple[NodeView, ...] = ()
    pending_pods: tuple[PendingPod, ...] = ()
    problems: tuple[Problem, ...] = ()  # of the cluster as a whole
    counts_every_claim: bool = True
    unread: tuple[str, ...] = ()
