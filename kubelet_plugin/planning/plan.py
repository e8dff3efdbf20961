"""The plan of one claim, in the form in which it is recorded."""

from typing import get_args

from dra_driver.nvml.modes import ComputeMode

from dra_driver.models.claims import AllocatedDevice, Claim
from dra_driver.models.config import GpuSharing, Interval, MpsConfig
from dra_driver.models.config_parsing import ConfigError
from dra_driver.models.prepared import Daemon, GpuSetting, Phase, PreparedClaim, PreparedDevice
from dra_driver.problems import ProblemError
from kubelet_plugin.planning.facts import Grant, NodeFacts
from kubelet_plugin.planning.mps import plan_daemon
from kubelet_plugin.planning.precedence import Group, group_by_config
from kubelet_plugin.reasons import ClaimReason

ADMIN_SUFFIX = "-admin"


def plan_claim(claim: Claim, node: NodeFacts, *, running: bool = False) -> PreparedClaim:
    """`running` says that the claim has its devices already, so that a fault is no obstacle."""
    grants = [_grant(allocation, node) for allocation in claim.devices]
    if not running:
        for grant in grants:
            _check_health(grant, node)
    devices: list[PreparedDevice] = []
    daemons: list[Daemon] = []
    settings: list[GpuSetting] = []
    for group in group_by_config(claim.configs, grants):
        daemon = _daemon(claim, group, node)
        daemons += [daemon] if daemon else []
        settings += _settings(group, node)
        devices += [prepared_device(claim.ref.uid, grant, daemon) for grant in group.grants]
    return PreparedClaim(
        ref=claim.ref,
        boot_id=node.boot_id,
        # With nothing to change, one write says all that there is to say.
        phase=Phase.PREPARING if daemons or settings else Phase.PREPARED,
        devices=tuple(devices),
        daemons=tuple(daemons),
        settings=tuple(settings),
    )


def prepared_device(uid: str, grant: Grant, daemon: Daemon | None) -> PreparedDevice:
    suffix = ADMIN_SUFFIX if grant.allocation.admin_access else ""
    return PreparedDevice(
        allocation=grant.allocation,
        uuid=grant.device.uuid,
        gpu_uuid=grant.device.gpu.uuid,
        cdi_name=f"{uid}-{grant.allocation.device}{suffix}",
        daemon_id=daemon.id if daemon else None,
    )


def _grant(allocation: AllocatedDevice, node: NodeFacts) -> Grant:
    device = node.inventory.devices.get(allocation.device)
    if device is None or allocation.pool != node.name:
        raise ProblemError(
            ClaimReason.DEVICE_NOT_FOUND,
            f"the claim holds {allocation.device} of {allocation.pool}, but {node.name} has "
            f"{', '.join(node.inventory.devices) or 'no device'}",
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


def _daemon(claim: Claim, group: Group, node: NodeFacts) -> Daemon | None:
    if group.sharing is None or group.sharing.strategy != "MPS":
        return None
    _check_gate(node.rules.mps, "MPS", "MPSSupport")
    devices = [grant.device for grant in group.grants]
    config = group.sharing.mps_config or MpsConfig()
    try:
        return plan_daemon(claim.ref.uid, devices, config, node.rules.shm_mib)
    except ConfigError as error:
        raise group.refusal(error) from None


def _settings(group: Group, node: NodeFacts) -> list[GpuSetting]:
    if group.sharing is None:
        return []
    # Exclusive mode keeps a client from going round the daemon, and would defeat time-slicing.
    mode, level = ComputeMode.EXCLUSIVE_PROCESS, 0
    if group.sharing.strategy == "TimeSlicing":
        _check_gate(node.rules.time_slicing, "TimeSlicing", "TimeSlicingSettings")
        config = (
            group.sharing.time_slicing_config if isinstance(group.sharing, GpuSharing) else None
        )
        interval = config.interval if config and config.interval else "Default"
        mode, level = ComputeMode.DEFAULT, get_args(Interval).index(interval)
    return [
        GpuSetting(uuid=grant.device.uuid, compute_mode=mode, time_slice=level)
        for grant in group.grants
        if grant.device.mig is None
    ]


def _check_gate(enabled: bool, strategy: str, gate: str) -> None:
    if not enabled:
        raise ProblemError(
            ClaimReason.FEATURE_DISABLED,
            f"sharing.strategy is {strategy}, which is switched off on this node",
            f"set the Helm value featureGates.{gate} to true, or remove the config",
        )
