"""Plans for devices that a policy shares among claims."""

import hashlib
from dataclasses import dataclass

from dra_driver.models.config import GpuSharing, MpsConfig
from dra_driver.models.config_parsing import ConfigError, Mistake
from dra_driver.models.prepared import Daemon, Limits, Share
from dra_driver.models.quantity import MIB, parse_quantity
from dra_driver.models.shapes import Amounts, any_size_capacity, equal_parts
from dra_driver.problems import ProblemError
from kubelet_plugin.planning.facts import Grant, NodeFacts
from kubelet_plugin.planning.mps import mistake, plan_limits, size
from kubelet_plugin.planning.precedence import Group
from kubelet_plugin.reasons import ClaimReason

_BY_POLICY = "the GPU is shared with other claims, and its sharing policy decides that"


@dataclass(frozen=True)
class SharePlan:
    share: Share
    daemon: Daemon | None


def check_requests(grants: list[Grant]) -> None:
    """A container reaches one MPS daemon, and a shared daemon serves one device."""
    for grant in grants:
        if grant.shape and grant.shape.strategy == "MPS":
            names = sorted({other.device.name for other in _same_request(grant, grants)})
            if len(names) > 1:
                attribute = "uuid" if grant.device.mig else "parentUUID"
                raise ProblemError(
                    ClaimReason.SPANS_GPUS,
                    f"request {grant.allocation.request} was given {' and '.join(names)}, but "
                    "a container can reach the MPS daemon of only one shared GPU",
                    f"add the constraint matchAttribute: gpu.nvidia.com/{attribute} to the claim, "
                    "or ask for whole GPUs",
                )


def plan_share(grant: Grant, group: Group, node: NodeFacts) -> SharePlan:
    assert grant.shape
    try:
        _check_config(grant, group)
        if grant.shape.strategy == "TimeSlicing":
            return SharePlan(Share(), None)
        parts = len(_same_request(grant, group.grants))
        if grant.shape.replicas is None:
            # Kubernetes 1.34 can give one request several equal shares of a device.
            amounts = _consumed(grant)
            together = Amounts(amounts.memory_mib * parts, min(amounts.compute * parts, 100), parts)
        else:
            together = amounts = equal_parts(grant.device, grant.shape.replicas, parts)
        config = (group.sharing and group.sharing.mps_config) or MpsConfig()
        daemon = _shared_daemon(grant, node)
        if config.multi_user and not daemon.multi_user:
            raise mistake(f"is true, but {_BY_POLICY}", "multiUser")
        limits = _lowered(together, config, grant)
    except ConfigError as error:
        raise group.refusal(error, grant) from None
    return SharePlan(
        Share(memory_mib=amounts.memory_mib, compute=amounts.compute, limits=limits), daemon
    )


def _same_request(grant: Grant, grants: list[Grant]) -> list[Grant]:
    return [other for other in grants if other.allocation.request == grant.allocation.request]


def _check_config(grant: Grant, group: Group) -> None:
    sharing = group.sharing
    if sharing is None or grant.shape is None:
        return
    if sharing.strategy != grant.shape.strategy:
        text = f"is {sharing.strategy}, but must be {grant.shape.strategy}: {_BY_POLICY}"
        raise ConfigError(Mistake(("sharing", "strategy"), text))
    slicing = sharing.time_slicing_config if isinstance(sharing, GpuSharing) else None
    if slicing and slicing.interval not in (None, "Default"):
        text = f"is {slicing.interval}, but must be Default: the GPU is shared with other claims"
        raise ConfigError(Mistake(("sharing", "timeSlicingConfig", "interval"), text))
    if sharing.mps_config and sharing.mps_config.shm_size:
        raise mistake(f"is {size(sharing.mps_config.shm_size)}, but {_BY_POLICY}", "shmSize")


def _consumed(grant: Grant) -> Amounts:
    """The scheduler's figures, which may be rounded up from the request. None means all."""
    whole, consumed = any_size_capacity(grant.device), dict(grant.allocation.consumed_capacity)
    memory_mib = parse_quantity(consumed.get("memory", whole.memory_mib * MIB)) // MIB
    compute = parse_quantity(consumed.get("compute", whole.compute))
    # MPS reads a limit of 0 as none.
    return Amounts(min(max(1, memory_mib), whole.memory_mib), min(max(1, compute), 100), 1)


def _shared_daemon(grant: Grant, node: NodeFacts) -> Daemon:
    """It has no limits of its own: each client brings those of its claim."""
    policy = node.sharing.get(grant.device.name)
    digest = hashlib.sha256(f"{node.name} {grant.device.uuid}".encode()).hexdigest()
    return Daemon(
        id=f"shared-{digest[:20]}",
        uuids=(grant.device.uuid,),
        shared=True,
        multi_user=bool(policy and policy.multi_user),
        shm_mib=(policy and policy.shm_mib) or node.rules.shm_mib,
    )


def _lowered(share: Amounts, config: MpsConfig, grant: Grant) -> Limits:
    uuid = grant.device.uuid
    asked = plan_limits([grant.device], config, most_mib=share.memory_mib)
    if (asked.thread_percentage or 0) > share.compute:
        raise mistake(
            f"is {asked.thread_percentage}, but may be at most {share.compute}, the claim's share",
            "defaultActiveThreadPercentage",
        )
    memory_mib = asked.memory_mib.get(uuid, share.memory_mib)
    return Limits(
        thread_percentage=asked.thread_percentage or share.compute,
        memory_mib={uuid: memory_mib} if memory_mib else {},
    )
