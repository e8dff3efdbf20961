"""Which config each device takes: the last entry that applies to it. Entries never merge."""

from dataclasses import dataclass, field

from dra_driver.models.claims import ConfigEntry
from dra_driver.models.config import Sharing
from dra_driver.models.config_parsing import ConfigError, Mistake, parse_config
from dra_driver.problems import ProblemError
from kubelet_plugin.planning.facts import Grant
from kubelet_plugin.reasons import ClaimReason

_KINDS = ("GpuConfig", "MigDeviceConfig")


@dataclass(frozen=True)
class Group:
    """The devices that take one entry. Under MPS they have one daemon."""

    entry: ConfigEntry | None
    sharing: Sharing | None
    grants: list[Grant] = field(default_factory=list)

    def refusal(self, error: ConfigError, grant: Grant) -> ProblemError:
        return _refusal(self.entry, grant, error)


def group_by_config(entries: tuple[ConfigEntry, ...], grants: list[Grant]) -> list[Group]:
    ordered = sorted(entries, key=lambda entry: not entry.from_class)
    groups: dict[object, Group] = {}
    for grant in grants:
        entry = next((entry for entry in reversed(ordered) if _applies(entry, grant)), None)
        sharing = _sharing(entry, grant) if entry else None
        # The scheduler copies a class's entry for each request, or not, by its version.
        key = repr(sharing) if entry and entry.from_class else id(entry)
        groups.setdefault(key, Group(entry, sharing)).grants.append(grant)
    return list(groups.values())


def _kind_for(grant: Grant) -> str:
    return "MigDeviceConfig" if grant.device.mig else "GpuConfig"


def _applies(entry: ConfigEntry, grant: Grant) -> bool:
    if grant.allocation.request in entry.requests:
        return True
    # A request's name covers its subrequests, which may be of either type.
    if entry.requests and grant.allocation.main_request not in entry.requests:
        return False
    kind = entry.parameters.get("kind") if isinstance(entry.parameters, dict) else None
    # A misspelt kind applies, so that it is refused and not passed over.
    return kind == _kind_for(grant) or kind not in (*_KINDS, "VfioDeviceConfig")


def _sharing(entry: ConfigEntry, grant: Grant) -> Sharing | None:
    try:
        config = parse_config(entry.parameters)
        if config.kind != _kind_for(grant):
            text = f'is "{config.kind}", but must be {_kind_for(grant)} for {grant.device.name}'
            raise ConfigError(Mistake(("kind",), text))
        if config.sharing and grant.allocation.admin_access:
            text = "is set, but admin access must leave the device as its owner has it"
            raise ConfigError(Mistake(("sharing",), text))
    except ConfigError as error:
        raise _refusal(entry, grant, error) from None
    return config.sharing


def _refusal(entry: ConfigEntry | None, grant: Grant, error: ConfigError) -> ProblemError:
    place = "DeviceClass" if entry and entry.from_class else "ResourceClaim or its template"
    return ProblemError(
        ClaimReason.INVALID_CONFIG,
        f"in the config for request {grant.allocation.request}, {error}",
        f"correct the {place}, and create the pod again",
    )
