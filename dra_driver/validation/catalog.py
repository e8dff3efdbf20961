"""The claims and classes in the files, and what each request is known to be given."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from dra_driver.documents.reader import Document
from dra_driver.documents.tree import Node
from dra_driver.names import DRIVER_NAME
from dra_driver.validation.published import DEVICE_CLASSES, SHARE_ATTRIBUTES, SHARE_CAPACITIES
from dra_driver.validation.selection import required_values

CONFIG_KINDS = {"gpu": "GpuConfig", "mig": "MigDeviceConfig"}

# A class that is not in the files is known by its name alone, such as shared.gpu.nvidia.com.
_OUR_CLASS = re.compile(r".*\b(gpu|mig-.*)\.nvidia\.com")
_SHARED_CLASS = re.compile(r"\b(shared?|mps|time-?slic\w+)\b")


@dataclass(frozen=True)
class Request:
    """A request, or one choice of its firstAvailable."""

    name: str  # gpu, or gpu/small
    body: Node
    ours: bool
    device_type: str | None
    shared: bool  # it gets parts or shares of devices
    strategy: str | None  # of the policy that shares them
    class_configs: tuple[Node, ...]

    @property
    def main_name(self) -> str:
        return self.name.partition("/")[0]

    @property
    def count(self) -> int | None:
        """None for all that match."""
        count = self.body["count"].value
        if self.body["allocationMode"].value == "All":
            return None
        return count if type(count) is int and count > 0 else 1

    def is_named_by(self, entry: Node) -> bool:
        """By a config or a constraint, which covers every request if it names none."""
        names = {name.text for name in entry["requests"].elements()}
        return not names or bool(names & {self.name, self.main_name})


@dataclass(frozen=True)
class Claim:
    devices: Node
    requests: tuple[Request, ...]

    def configs_for(self, request: Request) -> list[Node]:
        """As the plugin orders them: the last one is in force."""
        entries = (*request.class_configs, *our_configs(self.devices))
        return [entry for entry in entries if _applies(entry, request)]

    def uses_mps(self, request: Request) -> bool:
        configs = self.configs_for(request)
        sharing = configs[-1].at("opaque", "parameters", "sharing") if configs else None
        return request.strategy == "MPS" or bool(sharing and sharing["strategy"].value == "MPS")


def our_configs(holder: Node) -> list[Node]:
    entries = holder["config"].elements()
    return [entry for entry in entries if entry.at("opaque", "driver").value == DRIVER_NAME]


def _applies(entry: Node, request: Request) -> bool:
    if request.name in (name.text for name in entry["requests"].elements()):
        return True
    kind = entry.at("opaque", "parameters", "kind").text
    fits = CONFIG_KINDS.get(request.device_type or "", kind) == kind
    return request.is_named_by(entry) and (fits or kind not in CONFIG_KINDS.values())


class Catalog:
    def __init__(self, objects: Iterable[Document], others: Iterable[Document]) -> None:
        """Among `others` may be this chart's values, whose policies make classes."""
        self._objects: dict[tuple[str, str], list[Document]] = {}
        for document in objects:
            name = document.root.at("metadata", "name").text
            self._objects.setdefault((document.kind, name), []).append(document)
        self._policy_strategies: dict[str, set[str]] = {}
        for document in others:
            for policy in document.root["sharingPolicies"].elements():
                if name := policy["deviceClassName"].text:
                    self._policy_strategies.setdefault(name, set()).add(policy["strategy"].text)

    def names(self, kind: str) -> list[str]:
        names = [name for each, name in self._objects if each == kind]
        if kind == "DeviceClass":
            names += [*DEVICE_CLASSES, *self._policy_strategies]
        return names

    def find(self, kind: str, name: str, user: Document) -> Document | None:
        """Of several with one name, the one in the user's own file, or else the last."""
        namespace = _namespace(user) if kind != "DeviceClass" else ""
        found = [
            document
            for document in self._objects.get((kind, name), ())
            if not namespace or _namespace(document) in ("", namespace)
        ]
        found.sort(key=lambda document: document.root.source == user.root.source)
        return found[-1] if found else None

    def claim(self, document: Document) -> Claim:
        spec = document.root["spec"]
        devices = (spec["spec"] if document.kind == "ResourceClaimTemplate" else spec)["devices"]
        requests = (self._request(name, body, document) for name, body in _bodies(devices))
        return Claim(devices, tuple(requests))

    def _request(self, name: str, body: Node, claim: Document) -> Request:
        class_name = body["deviceClassName"].text
        device_class = self.find("DeviceClass", class_name, claim)
        required = self._implied_by(class_name, device_class) | required_values(body["selectors"])
        ours = required.get("driver", DRIVER_NAME if required else None) == DRIVER_NAME
        asked = {key.rpartition("/")[2] for key in body.at("capacity", "requests").entries()}
        strategy = required.get("sharingStrategy")
        if strategy is None and asked & {*SHARE_CAPACITIES}:
            strategy = "MPS"
        by_attribute = any(required.get(name, "!")[:1] != "!" for name in SHARE_ATTRIBUTES)
        return Request(
            name=name,
            body=body,
            ours=ours,
            device_type=required.get("type"),
            shared=ours and (by_attribute or strategy in ("MPS", "TimeSlicing", "!None")),
            strategy=strategy if ours and strategy in ("MPS", "TimeSlicing") else None,
            class_configs=tuple(our_configs(device_class.root["spec"])) if device_class else (),
        )

    def _implied_by(self, class_name: str, device_class: Document | None) -> dict[str, str]:
        if strategies := self._policy_strategies.get(class_name):
            return {"sharingStrategy": min(strategies) if len(strategies) == 1 else "!None"}
        if device_class:
            return required_values(device_class.root.at("spec", "selectors"))
        if class_name in DEVICE_CLASSES:
            return {"type": DEVICE_CLASSES[class_name]}
        if _OUR_CLASS.fullmatch(class_name) and (words := _SHARED_CLASS.findall(class_name)):
            return {"sharingStrategy": "MPS" if "mps" in words else "!None"}
        return {}


def _namespace(document: Document) -> str:
    return document.root.at("metadata", "namespace").text


def _bodies(devices: Node) -> Iterator[tuple[str, Node]]:
    for request in devices["requests"].elements():
        name, choices = request["name"].text, request["firstAvailable"].elements()
        yield from ((f"{name}/{choice['name'].text}", choice) for choice in choices)
        if not choices:
            yield name, request["exactly"] if request["exactly"].value else request
