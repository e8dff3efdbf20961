"""The plan of one claim, in the form in which it is recorded."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from dra_driver.models.claims import AllocatedDevice, Claim
from dra_driver.models.config import GpuSharing, Interval, MpsConfig
from dra_driver.models.config_parsing import ConfigError
from dra_driver.models.prepared import (
    Daemon,
    GpuSetting,
    MigMode,
    Phase,
    PreparedClaim,
    PreparedDevice,
    Share,
)
from dra_driver.models.shapes import parse_name
from dra_driver.nvml.modes import ComputeMode
from dra_driver.problems import ProblemError
from kubelet_plugin.planning.facts import Grant, NodeFacts
from kubelet_plugin.planning.mps import plan_daemon
from kubelet_plugin.planning.precedence import Group, group_by_config
from kubelet_plugin.planning.shares import check_requests, plan_share
from kubelet_plugin.reasons import ClaimReason

ADMIN_SUFFIX = "-admin"
REPEAT_MARK = "_"  # before a number, where a claim has several shares of one device


@dataclass(frozen=True)
class _Step:
    """What one device of the allocation needs."""

    grant: Grant
    daemon: Daemon | None = None
    setting: GpuSetting | None = None
    share: Share | None = None


def plan_claim(claim: Claim, node: NodeFacts, *, running: bool = False) -> PreparedClaim:
    """`running` says that the claim has its devices already, so that a fault is no obstacle."""
    grants = [_grant(allocation, node) for allocation in claim.devices]
    if not running:
        for grant in grants:
            _check_health(grant, node)
    check_requests(grants)
    steps = [
        step
        for group in group_by_config(claim.configs, grants)
        for step in _steps(claim.ref.uid, group, node)
    ]
    daemons = {step.daemon.id: step.daemon for step in steps if step.daemon}
    settings = {step.setting.uuid: step.setting for step in steps if step.setting}
    plan = PreparedClaim(
        ref=claim.ref,
        boot_id=node.boot_id,
        phase=Phase.PREPARING,
        devices=tuple(_devices(claim.ref.uid, steps)),
        daemons=tuple(daemons.values()),
        settings=tuple(settings.values()),
        mig_modes=_mig_modes(grants),
    )
    # With nothing to change, one write says all that there is to say.
    return plan if plan.has_effects else plan.in_phase(Phase.PREPARED)


def prepared_device(uid: str, grant: Grant, daemon: Daemon | None) -> PreparedDevice:
    device, is_admin = grant.device, grant.allocation.admin_access
    return PreparedDevice(
        allocation=grant.allocation,
        # Admin access carves nothing, and outlasts what others carve: it is given the GPU.
        uuid=device.gpu.uuid if is_admin and device.on_demand else device.uuid,
        gpu_uuid=device.gpu.uuid,
        cdi_name=f"{uid}-{grant.allocation.device}{ADMIN_SUFFIX if is_admin else ''}",
        daemon_id=daemon.id if daemon else None,
        slot=device.mig.slot if device.mig and device.on_demand and not is_admin else None,
    )


def _mig_modes(grants: list[Grant]) -> tuple[MigMode, ...]:
    modes = {}
    for device in (grant.device for grant in grants if not grant.allocation.admin_access):
        gpu = device.gpu
        leaves_mig_mode = device.mig is None and gpu.mig_enabled
        if (
            gpu.partitioning
            and gpu.partitioning.changes_mode
            and (device.on_demand or leaves_mig_mode)
        ):
            modes[gpu.uuid] = MigMode(
                uuid=gpu.uuid, enabled=device.on_demand, previous=gpu.mig_enabled
            )
    return tuple(modes.values())


def _devices(uid: str, steps: list[_Step]) -> Iterator[PreparedDevice]:
    seen: Counter[str] = Counter()
    for step in steps:
        device = prepared_device(uid, step.grant, step.daemon)
        repeats = seen[device.cdi_name]
        seen[device.cdi_name] += 1
        name = f"{device.cdi_name}{REPEAT_MARK}{repeats}" if repeats else device.cdi_name
        yield device.model_copy(update={"cdi_name": name, "share": step.share})


def _grant(allocation: AllocatedDevice, node: NodeFacts) -> Grant:
    name, shape = parse_name(allocation.device)
    device = node.inventory.offers.get(name)
    if device is None or allocation.pool != node.name or (shape and device.on_demand):
        carvable = [gpu.name for gpu in node.inventory.gpus if gpu.placements]
        present = [*node.inventory.devices, *(f"room to carve on {it}" for it in carvable)]
        raise ProblemError(
            ClaimReason.DEVICE_NOT_FOUND,
            f"the claim holds {allocation.device} of {allocation.pool}, but {node.name} has "
            f"{', '.join(present) or 'no device'}",
            f"see `kubectl describe gpunode {node.name}`, and create the pod again",
        )
    return Grant(allocation, device)


def _check_health(grant: Grant, node: NodeFacts) -> None:
    for fault in node.faults:
        if fault.affects(grant.device) and not grant.allocation.admin_access:
            raise ProblemError(
                ClaimReason.DEVICE_UNHEALTHY,
                f"{grant.device.name} is unhealthy: {fault.message}",
                "wait for it to recover, or create the pod again to get another device",
            )


def _steps(uid: str, group: Group, node: NodeFacts) -> Iterator[_Step]:
    daemon = _own_daemon(uid, group, node)
    for grant in group.grants:
        if grant.shape:
            _check_gate(grant.shape.strategy, node)
            planned = plan_share(grant, group, node)
            yield _Step(grant, planned.daemon, _setting(grant, planned.daemon), planned.share)
        elif group.sharing:
            _check_gate(group.sharing.strategy, node)
            yield _Step(grant, daemon, _setting(grant, daemon, _time_slice(group)))
        else:
            yield _Step(grant)


def _own_daemon(uid: str, group: Group, node: NodeFacts) -> Daemon | None:
    devices = [grant.device for grant in group.grants if grant.shape is None]
    if not devices or group.sharing is None or group.sharing.strategy != "MPS":
        return None
    config = group.sharing.mps_config or MpsConfig()
    try:
        return plan_daemon(uid, devices, config, node.rules.shm_mib)
    except ConfigError as error:
        raise group.refusal(error, group.grants[0]) from None


def _time_slice(group: Group) -> int:
    config = group.sharing.time_slicing_config if isinstance(group.sharing, GpuSharing) else None
    return get_args(Interval).index(config.interval) if config and config.interval else 0


def _setting(grant: Grant, daemon: Daemon | None, time_slice: int = 0) -> GpuSetting | None:
    if grant.device.mig:
        return None
    # Exclusive mode keeps a client from going round the daemon, and would defeat time-slicing.
    mode = ComputeMode.EXCLUSIVE_PROCESS if daemon else ComputeMode.DEFAULT
    return GpuSetting(uuid=grant.device.uuid, compute_mode=mode, time_slice=time_slice)


def _check_gate(strategy: str, node: NodeFacts) -> None:
    gate, enabled = {
        "MPS": ("MPSSupport", node.rules.mps),
        "TimeSlicing": ("TimeSlicingSettings", node.rules.time_slicing),
    }[strategy]
    if not enabled:
        raise ProblemError(
            ClaimReason.FEATURE_DISABLED,
            f"the claim needs the sharing strategy {strategy}, which is switched off on this node",
            f"set the Helm value featureGates.{gate} to true",
        )
