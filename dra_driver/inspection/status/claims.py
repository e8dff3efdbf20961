"""What one claim holds of one GPU or MIG device."""

from dra_driver.inspection.cluster.claims import Holding
from dra_driver.inspection.status.view import ClaimView
from dra_driver.models.config import MpsConfig, Sharing
from dra_driver.models.config_parsing import ConfigError, parse_config
from dra_driver.models.quantity import MIB
from dra_driver.models.shapes import parse_name


def describe_claim(holdings: list[Holding], memory_bytes: int | None) -> ClaimView:
    """`holdings` are all of one claim, on a device that has this much memory."""
    first = holdings[0]
    taking = [each for each in holdings if not each.allocation.admin_access]
    memory, compute = _amounts(taking, memory_bytes) if taking else (None, None)
    sharing = _own_sharing(first)
    limits = (sharing and sharing.mps_config) or MpsConfig()
    limit_mib = limits.default_pinned_device_memory_limit
    return ClaimView(
        namespace=first.claim.namespace,
        name=first.claim.name,
        pods=first.pods,
        devices=tuple(each.allocation.device for each in holdings),
        admin_access=not taking,
        memory_bytes=memory,
        compute_percent=compute,
        strategy=sharing.strategy if sharing else None,
        process_memory_bytes=limit_mib and limit_mib * MIB,
        process_compute_percent=limits.default_active_thread_percentage or None,
    )


def _amounts(holdings: list[Holding], memory_bytes: int | None) -> tuple[int | None, int | None]:
    shape = parse_name(holdings[0].allocation.device)[1]
    if shape is None:
        return memory_bytes, 100
    if shape.strategy == "TimeSlicing":
        return None, None
    if shape.replicas:
        parts = len(holdings)
        return memory_bytes and memory_bytes * parts // shape.replicas, max(
            1, 100 * parts // shape.replicas
        )
    shares = [each.consumed for each in holdings]
    memory = sum(share.get("memory", memory_bytes or 0) for share in shares)
    return memory or None, sum(share.get("compute", 100) for share in shares)


def _own_sharing(holding: Holding) -> Sharing | None:
    """From the last config that applies. The plugin reports one that is wrong."""
    allocation = holding.allocation
    kind = "MigDeviceConfig" if "-mig-" in allocation.device else "GpuConfig"
    for entry in reversed(holding.configs):
        if not entry.requests or {allocation.request, allocation.main_request} & {*entry.requests}:
            try:
                config = parse_config(entry.parameters)
            except ConfigError:
                return None
            if config.kind == kind:
                return config.sharing
    return None
