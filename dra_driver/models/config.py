"""The opaque config of a claim or a DeviceClass: NVIDIA's GpuConfig and MigDeviceConfig."""

import re
from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    PlainValidator,
    ValidationInfo,
    field_validator,
)
from pydantic.alias_generators import to_camel

from dra_driver.models.quantity import MIB, parse_quantity

Interval = Literal["Default", "Short", "Medium", "Long"]

_DEVICE_KEY = re.compile(r"[0-9]{1,3}|(GPU|MIG)-[0-9A-Za-z/-]{1,80}")


def _percentage(value: object) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or not 0 <= value <= 100:
        raise ValueError("must be a whole number from 0 to 100, with no quotes or % sign")
    return value


def _mebibytes(value: object) -> int:
    mebibytes = parse_quantity(value) // MIB
    if mebibytes < 1:
        raise ValueError("must be at least 1Mi; a number with no unit counts bytes")
    return mebibytes


def _device_key(value: object) -> str:
    if not _DEVICE_KEY.fullmatch(str(value)):
        raise ValueError("must be a device's index, such as 0, or its UUID")
    return str(value)


Percentage = Annotated[int, PlainValidator(_percentage)]
Mebibytes = Annotated[int, PlainValidator(_mebibytes)]
DeviceKey = Annotated[str, PlainValidator(_device_key)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, alias_generator=to_camel)


class MpsConfig(Section):
    default_active_thread_percentage: Percentage | None = None
    default_pinned_device_memory_limit: Mebibytes | None = None
    default_per_device_pinned_memory_limit: dict[DeviceKey, Mebibytes] | None = None
    multi_user: bool | None = None
    shm_size: Mebibytes | None = None  # ours; NVIDIA's driver has no such field


class TimeSlicingConfig(Section):
    interval: Interval | None = None


class Sharing(Section):
    strategy: Literal["MPS", "TimeSlicing"]
    mps_config: MpsConfig | None = None

    @field_validator("mps_config", "time_slicing_config", check_fields=False)
    @classmethod
    def _fits_the_strategy(cls, block: Section | None, info: ValidationInfo) -> Section | None:
        needed = "MPS" if info.field_name == "mps_config" else "TimeSlicing"
        strategy = info.data.get("strategy", needed)
        if block is not None and strategy != needed:
            raise ValueError(f"is allowed only with strategy {needed}, not {strategy}")
        return block


class GpuSharing(Sharing):
    time_slicing_config: TimeSlicingConfig | None = None


class DeviceConfig(Section):
    api_version: Literal["resource.nvidia.com/v1beta1"]
    kind: Literal["GpuConfig", "MigDeviceConfig"]
    sharing: Sharing | None = None


class GpuConfig(DeviceConfig):
    sharing: GpuSharing | None = None


class MigDeviceConfig(DeviceConfig):
    pass
