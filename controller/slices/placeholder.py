"""A way round a fault in the scheduler of Kubernetes 1.34 (kubernetes/kubernetes#133705).

Before it gives a request its Nth device, it checks for room on the slice's Nth device, whichever
that is. So once the first GPU of a slice is full, nothing else in that slice can be allocated.
A first device that no class selects always has room. A slice for each GPU would be no cure, as the
Nth device of so short a slice does not exist.
"""

from collections.abc import Sequence

from controller.slices.devices import canonical_quantity
from dra_driver.kube.client import Json
from dra_driver.models.quantity import parse_quantity
from dra_driver.names import PLACEHOLDER


def is_any_size(device: Json) -> bool:
    return "allowMultipleAllocations" in device


def with_placeholder(devices: Sequence[Json], slice_index: int) -> tuple[Json, ...]:
    """Any-size devices must come last, out of the way of requests for several whole ones."""
    if len(devices) < 2 or not is_any_size(devices[-1]):
        return tuple(devices)
    most: dict[str, int] = {}
    for device in devices:
        for name, capacity in device.get("capacity", {}).items():
            most[name] = max(most.get(name, 0), parse_quantity(capacity["value"]))
    placeholder = {
        "name": f"{PLACEHOLDER}-{slice_index}",
        "attributes": {"type": {"string": PLACEHOLDER}},
        "capacity": {name: {"value": canonical_quantity(it)} for name, it in most.items()},
    }
    return (placeholder, *devices)
