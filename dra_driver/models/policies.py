"""Sharing policies: the Helm value `sharingPolicies`."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, StrictInt, StringConstraints, model_validator

from dra_driver.models.base import Model
from dra_driver.models.config import Mebibytes
from dra_driver.models.inventory import Device
from dra_driver.models.shapes import Shape, Strategy

# NVIDIA's device plugin chooses its config by this label, and converted policies keep doing so.
CONFIG_LABEL = "nvidia.com/device-plugin.config"

# In `devices`: every GPU that is not in MIG mode, and every MIG device.
ALL_GPUS = "gpu"
ALL_MIG_DEVICES = "mig"

_Name = Annotated[str, StringConstraints(pattern=r"^[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?$")]


class SharingPolicy(Model):
    model_config = ConfigDict(extra="forbid")

    name: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")]
    node_selector: dict[str, str] = Field(default_factory=dict)
    # Each is a GPU's index, a UUID, a product name, a MIG profile, `gpu` or `mig`.
    # `*` is a wildcard.
    devices: Literal["all"] | tuple[StrictInt | str, ...] = "all"
    strategy: Strategy
    replicas: Annotated[int, Field(ge=1, le=1000)] | None = None
    device_class_name: _Name | None = None
    multi_user: bool = False
    shm_size: Mebibytes | None = None

    @model_validator(mode="after")
    def _has_a_shape(self) -> Self:
        if self.strategy == "TimeSlicing" and self.replicas is None:
            raise ValueError("TimeSlicing needs replicas")
        return self

    @property
    def shape(self) -> Shape:
        return Shape(strategy=self.strategy, replicas=self.replicas)

    def selects_node(self, labels: Mapping[str, str]) -> bool:
        return self.node_selector.items() <= labels.items()

    def selects_device(self, device: Device) -> bool:
        """What picks a GPU also picks its MIG devices."""
        if self.devices == "all" or (ALL_MIG_DEVICES if device.mig else ALL_GPUS) in self.devices:
            return True
        product = device.gpu.product_name or ""
        # Node labels spell a product with hyphens.
        names = [str(device.gpu.index), device.gpu.uuid, product, product.replace(" ", "-")]
        names += [device.mig.uuid, device.mig.profile] if device.mig else []
        return any(fnmatchcase(name, str(pattern)) for pattern in self.devices for name in names)


def first_match(
    policies: Iterable[SharingPolicy], labels: Mapping[str, str], device: Device
) -> SharingPolicy | None:
    return next((p for p in policies if p.selects_node(labels) and p.selects_device(device)), None)
