"""The claims that hold a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass

from dra_driver.kube.client import KubeClient
from dra_driver.kube.resource_api import ResourceApi
from dra_driver.models.claims import Claim, ClaimRef
from dra_driver.problems import Problem
from dra_driver.removal.reasons import RemovalReason


@dataclass(frozen=True)
class HeldClaim:
    ref: ClaimRef
    node_names: frozenset[str]
    pods: tuple[str, ...]  # namespace/name

    def __str__(self) -> str:
        users = ", ".join(f"pod {pod}" for pod in self.pods) or "no pod"
        return f"{users} (claim {self.ref} on {', '.join(sorted(self.node_names))})"


def list_held_claims(client: KubeClient, api: ResourceApi) -> list[HeldClaim]:
    held = []
    for item in client.list(api.claims()):
        claim = Claim.from_api(item)
        if claim.devices:
            pods = tuple(
                f"{claim.ref.namespace}/{consumer['name']}"
                for consumer in item["status"].get("reservedFor") or ()
                if consumer["resource"] == "pods"
            )
            held.append(HeldClaim(claim.ref, frozenset(it.pool for it in claim.devices), pods))
    return held


def gpus_in_use(claims: Sequence[HeldClaim], *, named: int = 5) -> Problem:
    """Short enough for an Event."""
    more = f" and {len(claims) - named} more" if len(claims) > named else ""
    return Problem(
        RemovalReason.GPUS_IN_USE,
        f"GPUs are in use by {', '.join(str(it)[:160] for it in claims[:named])}{more}",
        "delete those pods, or their claims, and uninstall again: without the driver they "
        "could not finish terminating",
    )
