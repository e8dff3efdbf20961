"""From each GPU's links to groups in which any two GPUs are linked. Pure."""

from collections.abc import Iterable

from dra_driver.nvml.findings import Look

_SWITCH = "switch"


def nvlink_groups(looks: Iterable[Look]) -> dict[str, str]:
    """The group's name by GPU UUID. A GPU that is in no group with another is left out.

    A constraint can only ask for equal values, so a GPU is in one group, though in a mesh such as
    the DGX-1's it also has links out of it.
    """
    groups: list[list[Look]] = []
    for look in sorted(looks, key=lambda it: it.gpu.pci_bus_id or ""):
        fitting = (group for group in groups if all(_linked(look, other) for other in group))
        if group := next(fitting, None):
            group.append(look)
        else:
            groups.append([look])
    return {look.gpu.uuid: group[0].gpu.name for group in groups if group[1:] for look in group}


def _linked(one: Look, other: Look) -> bool:
    return (
        (_SWITCH in one.nvlink_ends and _SWITCH in other.nvlink_ends)
        or one.gpu.pci_bus_id in other.nvlink_ends
        or other.gpu.pci_bus_id in one.nvlink_ends
    )
