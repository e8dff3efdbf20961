"""Whose GPU memory it is: from NVML's processes to claims and pods."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from dra_driver.models.prepared import PreparedClaim, PreparedDevice
from dra_driver.models.shapes import parse_name
from dra_driver.node_state.usage import claims_of_process
from dra_driver.nvml.findings import GpuProcess
from kubelet_plugin.node.pods import PodView

# The systemd cgroup driver spells a UID with underscores.
_POD_IN_CGROUP = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")


class User(NamedTuple):
    device: str
    namespace: str
    claim: str
    pod: str  # empty where it cannot be told


def memory_in_use(
    processes: Iterable[GpuProcess],
    records: Iterable[PreparedClaim],
    pods: Iterable[PodView],
    proc: Path = Path("/proc"),
) -> dict[User, int]:
    """A pod that holds a device and uses none of it counts 0. An MPS server counts for nobody."""
    holders: dict[str, dict[str, tuple[PreparedClaim, PreparedDevice]]] = {}
    for record in records:
        for device in record.devices:
            if not device.allocation.admin_access:
                holders.setdefault(device.uuid, {})[record.ref.uid] = record, device
    pods_of = _pods_by_claim(pods)

    def user(record: PreparedClaim, device: PreparedDevice, pod: str) -> User:
        name = parse_name(device.allocation.device)[0]
        return User(name, record.ref.namespace, record.ref.name, pod)

    used: Counter[User] = Counter()
    for record, device in (held for claims in holders.values() for held in claims.values()):
        for name in pods_of.get((record.ref.namespace, record.ref.name), {}).values():
            used[user(record, device, name)] = 0
    for process in processes:
        if held := _holder(process.pid, holders.get(process.uuid, {}), proc):
            names = pods_of.get((held[0].ref.namespace, held[0].ref.name), {})
            used[user(*held, _pod_name(process.pid, names, proc))] += process.memory_bytes or 0
    return dict(used)


def _pods_by_claim(pods: Iterable[PodView]) -> dict[tuple[str | None, str], dict[str, str]]:
    """From a claim's namespace and name to its pods' names, by UID."""
    found: dict[tuple[str | None, str], dict[str, str]] = {}
    for pod in pods:
        for use in (use for container in pod.containers for use in container.uses):
            claim = (pod.subject.namespace, use.claim_name)
            found.setdefault(claim, {})[pod.subject.uid] = pod.subject.name
    return found


def _holder(
    pid: int, holders: dict[str, tuple[PreparedClaim, PreparedDevice]], proc: Path
) -> tuple[PreparedClaim, PreparedDevice] | None:
    if marked := sorted(claims_of_process(pid, proc) & holders.keys()):
        return holders[marked[0]]
    # A container that another driver started has no mark, but a GPU held whole has one user.
    unshared = (it for it in holders.values() if not (it[1].daemon_id or it[1].share))
    return next(unshared, None)


def _pod_name(pid: int, names: dict[str, str], proc: Path) -> str:
    if len(names) == 1:
        return next(iter(names.values()))
    try:
        found = _POD_IN_CGROUP.search((proc / str(pid) / "cgroup").read_text(errors="replace"))
    except OSError:
        return ""  # it has exited
    return names.get(found[1].replace("_", "-"), "") if found else ""
