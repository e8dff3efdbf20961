"""What MPS cannot do for a pod, and would otherwise fail at in silence."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from dra_driver.models.prepared import Daemon, PreparedClaim
from dra_driver.problems import Problem
from kubelet_plugin.node.pods import ContainerView, PodView
from kubelet_plugin.reasons import WorkloadReason


@dataclass(frozen=True)
class Client:
    """A container that is given at least one daemon."""

    pod: PodView
    container: ContainerView
    daemon_ids: frozenset[str]
    shares: tuple[str, ...]  # claim/request, on shared GPUs


def find_clients(pods: Iterable[PodView], records: Iterable[PreparedClaim]) -> list[Client]:
    by_name = {(record.ref.namespace, record.ref.name): record for record in records}
    clients = []
    for pod in pods:
        for container in pod.containers:
            given = [
                (use.claim_name, device)
                for use in container.uses
                if (record := by_name.get((pod.subject.namespace or "", use.claim_name)))
                for device in record.devices
                if device.daemon_id and use.request in (None, device.allocation.main_request)
            ]
            daemon_ids = frozenset(str(device.daemon_id) for _, device in given)
            shares = {f"{claim}/{d.allocation.main_request}" for claim, d in given if d.share}
            if given:
                clients.append(Client(pod, container, daemon_ids, tuple(sorted(shares))))
    return clients


def container_warnings(client: Client) -> Iterator[Problem]:
    container = client.container
    size = "the policy's shmSize" if client.shares else "sharing.mpsConfig.shmSize"
    if container.shm_volume:
        yield Problem(
            WorkloadReason.OWN_SHM,
            f"container {container.name} mounts the volume {container.shm_volume} at /dev/shm, "
            "where it must see the MPS daemon's; one hides the other",
            f"remove that volumeMount, and set the size with {size}",
        )
    if len(client.shares) > 1:
        yield Problem(
            WorkloadReason.SEVERAL_SHARES,
            f"container {container.name} names the shared requests {' and '.join(client.shares)}, "
            "but gets the GPU and the limits of only one",
            "ask for one larger share, or give each request a container of its own",
        )
    elif len(client.daemon_ids) > 1:
        yield Problem(
            WorkloadReason.SEVERAL_DAEMONS,
            f"container {container.name} is given {len(client.daemon_ids)} MPS daemons, "
            "but can reach only one",
            "put its GPUs in one claim under one config, or split the container",
        )


def user_warning(
    daemon: Daemon, multi_user_in_force: bool, clients: list[Client]
) -> Problem | None:
    """`clients` are those of `daemon`."""
    users = {client.container.user for client in clients if not client.container.runs_alone}
    # Most images run as root, so root beside an image's own user is no reason to warn.
    if multi_user_in_force or len({user or 0 for user in users}) < 2:
        return None
    listed = ", ".join(sorted("the image's user" if user is None else str(user) for user in users))
    setting = "multiUser in the sharing policy" if daemon.shared else "sharing.mpsConfig.multiUser"
    other_way = (
        "install an NVIDIA driver that has multi-user mode, which this node's lacks"
        if daemon.multi_user
        else f"set {setting} to true"
    )
    return Problem(
        WorkloadReason.SEVERAL_USERS,
        f"containers of different users ({listed}) share one MPS daemon, which serves one user "
        "at a time, so CUDA hangs for the others",
        f"give them one runAsUser, or {other_way}",
    )


def restart_warning(restarts: int, cause: Problem | None) -> Problem:
    why = f" ({cause.message})" if cause else ""
    return Problem(
        WorkloadReason.DAEMON_RESTARTED,
        f"the MPS daemon failed{why} and was started again with its limits, restart {restarts}",
        "restart any container whose CUDA calls now fail",
    )
