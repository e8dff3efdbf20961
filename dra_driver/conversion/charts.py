"""What the Helm values of the device plugin, or of the GPU Operator, say about its configs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from dra_driver.conversion.plugin_config import check_mig_strategy
from dra_driver.documents.reader import Document, read_embedded
from dra_driver.documents.remarks import Remark, repeated_keys, warning
from dra_driver.documents.tree import Node

PLUGIN_FALLBACKS = ("named", "single")

_PLUGIN_KEYS = {"config", "migStrategy", "deviceListStrategy", "nvidiaDriverRoot", "gfd", "nfd"}
_OPERATOR_KEYS = {"mig", "migManager", "driver", "toolkit", "operator", "daemonsets"}
# As a dependency of another chart.
_CHART_NAMES = ("nvidia-device-plugin", "gpu-operator")
_PLACEMENT = {"nodeSelector": dict, "affinity": dict, "tolerations": list, "priorityClassName": str}


@dataclass(frozen=True)
class ChartValues:
    config_map_name: Node
    configs: Node
    default: Node
    fallbacks: tuple[str, ...]
    # The charts pass these in the environment, which beats every config.
    mig_strategy: str | None
    driver_root: Node | None
    placement: Mapping[str, object]  # of the plugin's pods
    remarks: tuple[Remark, ...]


def find_values(document: Document) -> Node | None:
    """Also inside the objects that install a chart, and in the operator's own."""
    root = document.root
    if document.kind in ("HelmChart", "HelmChartConfig"):
        root = read_embedded(root.at("spec", "valuesContent"))
    elif document.kind == "HelmRelease":
        root = root.at("spec", "values")
    elif document.kind == "ClusterPolicy" and document.api_version.startswith("nvidia.com/"):
        root = root["spec"]
    elif document.kind:
        return None
    for values in (root, *(root[name] for name in _CHART_NAMES)):
        if values.entries().keys() & {"devicePlugin", *_PLUGIN_KEYS, *_OPERATOR_KEYS}:
            return values
    return None


def parse_values(root: Node) -> ChartValues:
    plugin_config = root.at("devicePlugin", "config")
    of_operator = plugin_config.value is not None or bool(root.entries().keys() & _OPERATOR_KEYS)
    if of_operator:
        config, configs, pods = plugin_config, plugin_config["data"], root["daemonsets"]
        mig_strategy, driver_root = root.at("mig", "strategy"), None
        fallbacks: tuple[str, ...] = ()
        read = [config["create"]]
    else:
        config, configs, pods = root["config"], root.at("config", "map"), root
        mig_strategy, driver_root = root["migStrategy"], root["nvidiaDriverRoot"]
        listed = config["fallbackStrategies"]
        fallbacks = tuple(each.text for each in listed.elements()) or PLUGIN_FALLBACKS
        read = [listed, driver_root]
    check_mig_strategy(mig_strategy)
    # The operator's default. Only an empty string leaves the choice to each config.
    unset = "single" if of_operator and mig_strategy.value is None else None
    placement = {
        key: pods[key].value
        for key, kind in _PLACEMENT.items()
        if pods[key].value and isinstance(pods[key].value, kind)
    }
    read += [config["name"], config["default"], configs, mig_strategy]
    read += [pods[key] for key in placement]
    return ChartValues(
        config_map_name=config["name"],
        configs=configs,
        default=config["default"],
        fallbacks=fallbacks,
        mig_strategy=mig_strategy.text or unset,
        driver_root=driver_root,
        placement=placement,
        remarks=(*repeated_keys(root), *_left_over(root, read)),
    )


def _left_over(node: Node, read: list[Node]) -> Iterator[Remark]:
    for child in node.entries().values():
        below = [each.path for each in read if each.path[: len(child.path)] == child.path]
        if child.path in below or child.value in (None, "", {}, []):
            continue
        if below and child.entries():
            yield from _left_over(child, read)
        else:
            yield warning(child, "is not carried over: this chart has nothing that it maps to")
