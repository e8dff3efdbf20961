"""The shape of each device of one node: a pure function of policies, labels and allocations."""

from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field

from controller.reasons import ControllerReason
from controller.sharing.holdings import Holding
from controller.sharing.mistakes import policy_notices
from controller.sharing.policies import Policies
from controller.slices.features import Feature
from dra_driver.models.gpu_node import DeviceSharing
from dra_driver.models.inventory import Device, Inventory
from dra_driver.models.policies import first_match
from dra_driver.models.shapes import Shape, is_volta_or_later, most_clients
from dra_driver.problems import Problem

# A "part" that is the whole GPU, in the usual class. It exempts devices from a later policy.
_UNSHARED = Shape(strategy="TimeSlicing", replicas=1)
_NO_COUNTERS = Problem(
    ControllerReason.NO_PARTITIONABLE_DEVICES,
    "only the MIG devices that exist are offered, as the cluster cannot count overlapping ones",
    "switch on the Kubernetes feature gate DRAPartitionableDevices, or set the Helm value "
    "featureGates.DynamicMIG to false",
)


@dataclass
class Decision:
    # By device name. For a withheld device, what its running claims were given.
    sharing: dict[str, DeviceSharing] = field(default_factory=dict)
    withheld: set[str] = field(default_factory=set)
    carvable: set[str] = field(default_factory=set)  # GPUs, offered as partitionable devices
    allocated_whole: frozenset[str] = frozenset()
    needs_placeholder: bool = False
    notices: list[Problem] = field(default_factory=list)

    def note(self, notice: Problem) -> None:
        if notice not in self.notices:
            self.notices.append(notice)


def decide(
    inventory: Inventory,
    *,
    policies: Policies,
    labels: Mapping[str, str],
    holdings: Set[Holding],
    earlier: Mapping[str, DeviceSharing],
    has: Callable[[Feature], bool],
) -> Decision:
    """`earlier` is the last decision's `sharing`. `has` is asked only where it matters."""
    decision = Decision(
        allocated_whole=frozenset(it.device for it in holdings if it.shape is None),
        notices=list(policy_notices(policies, labels, inventory)),
    )
    for name, device in sorted(inventory.devices.items()):
        if device.mig and device.mig.carved:
            continue  # it belongs to one claim, and goes with it
        before = earlier.get(name)
        wanted = before if policies.mistake else _by_policy(policies, labels, device)
        if wanted and (obstacle := _obstacle(wanted, device, has)):
            wanted = None
            decision.note(obstacle)
        held = {it.shape for it in holdings if it.device == name}
        if wanted and any(it.device.startswith(f"{name}-mig-") for it in holdings):
            held.add(None)  # allocated, and about to be carved
        if notice := _in_the_way(name, wanted, before, held):
            decision.withheld.add(name)
            decision.note(notice)
            wanted = before if before and before.shape in held else None
        if wanted:
            decision.sharing[name] = wanted
    if any(it.shape.replicas is None for it in decision.sharing.values()):
        decision.needs_placeholder = not has(Feature.ROOM_CHECK_FIXED)
    _choose_carvable(inventory, decision, has)
    for gpu in inventory.gpus:
        if gpu.mig_enabled and gpu.can_be_whole and gpu.name in decision.carvable:
            decision.notices += _passed_over(_by_policy(policies, labels, gpu.whole))
    return decision


def _choose_carvable(
    inventory: Inventory, decision: Decision, has: Callable[[Feature], bool]
) -> None:
    for gpu in inventory.gpus:
        if gpu.partitioning and gpu.name not in decision.sharing.keys() | decision.withheld:
            if has(Feature.COUNTERS):
                decision.carvable.add(gpu.name)
            else:
                decision.note(_NO_COUNTERS)


def _passed_over(wanted: DeviceSharing | None) -> Iterator[Problem]:
    if wanted:
        yield Problem(
            ControllerReason.CANNOT_SHARE,
            f"{wanted.device} is carved on demand or given out whole, not as the policy "
            f"{wanted.policy} says: it is in MIG mode",
            "switch its MIG mode off while it is idle, or leave it out of the policy's devices",
        )


def _by_policy(
    policies: Policies, labels: Mapping[str, str], device: Device
) -> DeviceSharing | None:
    policy = first_match(policies.rules, labels, device)
    if policy is None or (policy.shape == _UNSHARED and not policy.device_class_name):
        return None
    return DeviceSharing(
        device=device.name,
        policy=policy.name,
        shape=policy.shape,
        device_class_name=policy.device_class_name,
        multi_user=policy.multi_user,
        shm_mib=policy.shm_size,
    )


def _obstacle(
    wanted: DeviceSharing, device: Device, has: Callable[[Feature], bool]
) -> Problem | None:
    if wanted.shape.strategy != "MPS":
        return None
    whole = f"{device.name} is given out whole, not as the policy {wanted.policy} says"
    if not is_volta_or_later(device):
        return Problem(
            ControllerReason.CANNOT_SHARE,
            f"{whole}: before Volta, MPS has no limits",
            "share this GPU with the strategy TimeSlicing",
        )
    if (wanted.shape.replicas or 0) > (most := most_clients(device)):
        return Problem(
            ControllerReason.CANNOT_SHARE,
            f"{whole}: MPS takes {most} clients on it, not {wanted.shape.replicas}",
            f"set replicas to {most} or less",
        )
    if wanted.shape.replicas is None and not has(Feature.CONSUMABLE_CAPACITY):
        return Problem(
            ControllerReason.NO_CONSUMABLE_CAPACITY,
            f"the devices of the policy {wanted.policy} are given out whole, as the cluster "
            "cannot count shares of any size",
            "give the policy a number of replicas, or switch on the Kubernetes feature gate "
            "DRAConsumableCapacity",
        )
    return None


def _in_the_way(
    name: str, wanted: DeviceSharing | None, before: DeviceSharing | None, held: Set[Shape | None]
) -> Problem | None:
    shape = wanted.shape if wanted else None
    if others := sorted(_words(it) for it in held if it != shape):
        why = f"it is to be {_words(shape)}, but is still in use {others[0]}"
    elif held and wanted and before and _needs_new_daemon(before, wanted):
        why = "its policy's multiUser or shmSize changed, and its MPS daemon is still in use"
    else:
        return None
    return Problem(
        ControllerReason.SHAPE_CHANGING,
        f"{name} takes no new claims: {why}",
        "it returns once its pods have ended; `kubectl gpu status` lists them",
    )


def _needs_new_daemon(before: DeviceSharing, wanted: DeviceSharing) -> bool:
    differs = (before.multi_user, before.shm_mib) != (wanted.multi_user, wanted.shm_mib)
    return differs and before.shape == wanted.shape and wanted.shape.strategy == "MPS"


def _words(shape: Shape | None) -> str:
    if shape is None:
        return "whole"
    if shape.replicas is None:
        return "in MPS shares of any size"
    return f"in {shape.replicas} {'MPS' if shape.strategy == 'MPS' else 'time-sliced'} parts"
