"""What is wrong with the policies or a node's label, and would otherwise just share nothing."""

from collections.abc import Iterator, Mapping

from controller.reasons import ControllerReason
from controller.sharing.policies import CONFIG_MAP, Policies
from dra_driver.models.inventory import Inventory
from dra_driver.models.policies import CONFIG_LABEL, SharingPolicy
from dra_driver.problems import Problem


def policy_notices(
    policies: Policies, labels: Mapping[str, str], inventory: Inventory
) -> Iterator[Problem]:
    if policies.mistake:
        yield Problem(
            ControllerReason.POLICIES_INVALID,
            f"devices keep their shapes, as the ConfigMap {CONFIG_MAP} cannot be read: "
            f"{policies.mistake}",
            "correct the Helm value sharingPolicies, and run helm upgrade",
        )
        return
    known = {it.node_selector.get(CONFIG_LABEL) for it in policies.rules}
    if (named := labels.get(CONFIG_LABEL)) and named not in known:
        choices = ", ".join(sorted(filter(None, known)))
        yield Problem(
            ControllerReason.UNKNOWN_CONFIG,
            f"the node's label {CONFIG_LABEL}={named} names no sharing policy",
            f"set the label to one of {choices}, or remove it"
            if choices
            else "turn the device plugin's config into policies with `gpu-dra convert`, "
            "or remove the label",
        )
    for policy in policies.rules:
        if policy.selects_node(labels):
            yield from _near_misses(policy, inventory)


def _near_misses(policy: SharingPolicy, inventory: Inventory) -> Iterator[Problem]:
    """To match nothing is usual in a mixed cluster, unless it names a part of the product."""
    if policy.devices == "all" or any(policy.selects_device(it.whole) for it in inventory.gpus):
        return
    for product in sorted({gpu.product_name or "" for gpu in inventory.gpus}):
        words = _words(product)
        for pattern in policy.devices:
            if isinstance(pattern, str) and not pattern.isdecimal() and _words(pattern) in words:
                yield Problem(
                    ControllerReason.NEAR_MISS,
                    f"the policy {policy.name} shares no GPU here: {pattern} is not the whole name "
                    f"of {product}",
                    f'write "{product}" in its devices, or a pattern with *',
                )


def _words(name: str) -> str:
    return f" {name.lower().replace('-', ' ')} "
