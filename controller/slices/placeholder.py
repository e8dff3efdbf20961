"""A way round a fault in the scheduler of Kubernetes 1.34 (kubernetes/kubernetes#133705).

Before it gives a request its Nth device, it checks for room on the slice's Nth device, whichever
that is. So once the first GPU of a slice is full, nothing else in that slice can be allocated. And
where the slice is shorter, as when `count: 2` meets a lone shared GPU, the scheduler crashes.
Devices that no class selects always have room, so a slice begins with one for each N.
"""

from collections.abc import Sequence

from controller.slices.devices import canonical_quantity
from dra_driver.kube.client import Json
from dra_driver.models.quantity import parse_quantity
from dra_driver.names import PLACEHOLDER

PLACEHOLDERS = 32  # the most devices that a claim can get


def is_any_size(device: Json) -> bool:
    return "allowMultipleAllocations" in device


def with_placeholders(devices: Sequence[Json], slice_index: int) -> tuple[Json, ...]:
    if not any(map(is_any_size, devices)):
        return tuple(devices)
    most: dict[str, int] = {}
    for device in devices:
        for name, capacity in device.get("capacity", {}).items():
            most[name] = max(most.get(name, 0), parse_quantity(capacity["value"]))
    fields = {
        "attributes": {"type": {"string": PLACEHOLDER}},
        "capacity": {name: {"value": canonical_quantity(it)} for name, it in most.items()},
    }
    numbers = range(slice_index * PLACEHOLDERS, (slice_index + 1) * PLACEHOLDERS)
    return (*({"name": f"{PLACEHOLDER}-{number}"} | fields for number in numbers), *devices)
