"""Which devices one config shares, and how."""

import re
from dataclasses import dataclass

from dra_driver.conversion.plugin_config import RESOURCE_PREFIX, PluginConfig, SharedResource
from dra_driver.documents.remarks import Remark, note, suggestion, warning
from dra_driver.models.config_parsing import quoted
from dra_driver.models.policies import ALL_GPUS, ALL_MIG_DEVICES
from dra_driver.models.shapes import Strategy

EVERY_DEVICE = (ALL_GPUS, ALL_MIG_DEVICES)

_MOST_REPLICAS = {"MPS": 48, "TimeSlicing": 1000}
# The plugin writes a dot for the + of 1g.5gb+me, which a resource's name cannot hold.
_MIG_RESOURCE = re.compile(r"mig-((?:[0-9]{1,2}c\.)?[0-9]{1,2}g\.[0-9]{1,4}gb)([.-][a-z.]{1,12})?")


@dataclass(frozen=True)
class Share:
    resource: str
    devices: tuple[str, ...]
    strategy: Strategy
    replicas: int
    class_name: str | None = None


WHOLE = Share("whole", EVERY_DEVICE, "TimeSlicing", 1)


def plan_shares(
    config: PluginConfig, forced_mig_strategy: str | None, remarks: list[Remark]
) -> list[Share]:
    own = config.mig_strategy
    mig_strategy = forced_mig_strategy or own.text or None
    if own.text and own.text != mig_strategy:
        text = (
            f"is {own.text}, but {mig_strategy} is in force, as the chart's setting beats it; "
            "--mig-strategy sets another"
        )
        remarks.append(warning(own, text))
    shares: dict[str, Share] = {}
    # The plugin gives the replicas of two entries for one resource the same IDs.
    for resource in sorted(config.resources, key=lambda resource: -resource.replicas):
        if resource.name in shares:
            text = "is not carried over: another entry gives this resource as many replicas or more"
            remarks.append(warning(resource.node, text))
        elif devices := _devices(resource, mig_strategy, remarks):
            replicas = _replicas(resource, config.strategy, remarks)
            class_name = _class_name(config, resource, devices, remarks)
            shares[resource.name] = Share(
                resource.name, devices, config.strategy, replicas, class_name
            )
    order = [resource.name for resource in config.resources]
    return sorted(shares.values(), key=lambda share: order.index(share.resource))


def _devices(
    resource: SharedResource, mig_strategy: str | None, remarks: list[Remark]
) -> tuple[str, ...]:
    name = resource.node["name"]
    if resource.name == "gpu":
        return EVERY_DEVICE if mig_strategy == "single" else (ALL_GPUS,)
    match = _MIG_RESOURCE.fullmatch(resource.name)
    if match is None:
        hint = suggestion(name.text, [f"{RESOURCE_PREFIX}gpu"])
        text = f"is not carried over: the device plugin offers no {quoted(name.text)}{hint}"
        remarks.append(warning(name, text))
        return ()
    if mig_strategy not in (None, "mixed"):
        text = f"is not carried over: under migStrategy {mig_strategy} there is no {name.text}"
        remarks.append(warning(name, text))
        return ()
    profile, extras = match.groups()
    return (profile + re.sub(r"^\.", "+", extras or ""),)


def _replicas(resource: SharedResource, strategy: Strategy, remarks: list[Remark]) -> int:
    most = _MOST_REPLICAS[strategy]
    if resource.replicas > most:
        text = f"is {resource.replicas}, and is lowered to {most}, the most that {strategy} takes"
        remarks.append(warning(resource.node["replicas"], text))
    return min(resource.replicas, most)


def _class_name(
    config: PluginConfig, resource: SharedResource, devices: tuple[str, ...], remarks: list[Remark]
) -> str | None:
    """Pods that asked for the resource by name need to be told where it went."""
    old_name = RESOURCE_PREFIX + resource.name
    stays_whole = config.strategy == "TimeSlicing" and resource.replicas == 1
    if config.renamed.value and not stays_whole:
        class_name = f"shared.{resource.name}.nvidia.com"
        text = f"makes the DeviceClass {class_name}: claim from it in place of {old_name}.shared"
        remarks.append(note(config.renamed, text))
        return class_name
    if config.renamed.value:
        text = f"is not carried over for {old_name}, whose one replica is the whole device"
        remarks.append(warning(config.renamed, text))
    if devices != (ALL_GPUS,):
        text = f"covers MIG devices: claim those from the class mig.nvidia.com, not as {old_name}"
        remarks.append(note(resource.node["name"], text))
    return None
