"""The sharing policies, as the chart hands them over in a ConfigMap."""

from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from dra_driver.kube.client import Json
from dra_driver.models.policies import SharingPolicy

CONFIG_MAP = "gpu-dra-sharing-policies"
_KEY = "policies.json"
_LIST = TypeAdapter(tuple[SharingPolicy, ...])


@dataclass(frozen=True)
class Policies:
    rules: tuple[SharingPolicy, ...] = ()
    mistake: str | None = None  # why they cannot be read


def read_policies(config_map: Json) -> Policies:
    try:
        return Policies(_LIST.validate_json((config_map.get("data") or {}).get(_KEY, "")))
    except ValidationError as error:
        first = error.errors()[0]
        path = "".join(f"[{it}]" if isinstance(it, int) else f".{it}" for it in first["loc"])
        return Policies(mistake=f"{_KEY}{path}: {first['msg']}")
