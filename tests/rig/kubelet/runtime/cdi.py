"""Read and apply CDI specs as containerd 1.7.2 does: the oldest runtime that the driver serves."""

import json
import os
import re

import yaml

from tests.rig.kubelet.runtime.container import ContainerError

_VERSIONS = ("0.3.0", "0.4.0", "0.5.0")
_KIND = r"[a-zA-Z]([\w.-]*[a-zA-Z0-9])?/[a-zA-Z]([\w-]*[a-zA-Z0-9])?"
_DEVICE_NAME = r"[a-zA-Z0-9]([\w.:-]*[a-zA-Z0-9])?"
_HOOK = "prestart|createRuntime|createContainer|startContainer|poststart|poststop"
_ENV = r"(?s)[^=]+=.*"
_PATH = r"/.*"

# A shape is a type, a pattern, a list of one shape, or fields ("!" marks those required).
_EDITS = {
    "env": [_ENV],
    "deviceNodes": [
        {"path!": _PATH, "hostPath": _PATH, "type": "[bcup]", "permissions": "[rwm]*"}
        | dict.fromkeys(("major", "minor", "fileMode", "uid", "gid"), int)
    ],
    "mounts": [{"hostPath!": _PATH, "containerPath!": _PATH, "options": [str], "type": str}],
    "hooks": [{"hookName!": _HOOK, "path!": _PATH, "args": [str], "env": [_ENV], "timeout": int}],
}
_SPEC = {
    "cdiVersion!": "|".join(map(re.escape, _VERSIONS)),
    "kind!": _KIND,
    "devices!": [{"name!": _DEVICE_NAME, "containerEdits!": _EDITS}],
    "containerEdits": _EDITS,
}


def validate(spec):
    """Raise ValueError for a spec that a runtime would discard."""
    _check(spec, _SPEC, "spec")
    names = [device["name"] for device in spec["devices"]]
    if len(set(names)) < len(names):
        raise ValueError("two devices have one name")
    edits = [device["containerEdits"] for device in spec["devices"]]
    if not all(any(each.values()) for each in edits):
        raise ValueError("a device has empty edits")
    edits.append(spec.get("containerEdits") or {})
    nodes = [node for each in edits for node in each.get("deviceNodes") or ()]
    mounts = [mount for each in edits for mount in each.get("mounts") or ()]
    needed = "0.4.0" if any("type" in mount for mount in mounts) else "0.3.0"
    if any(name[0].isdigit() for name in names) or any("hostPath" in node for node in nodes):
        needed = "0.5.0"
    if spec["cdiVersion"] < needed:
        raise ValueError(f"the spec needs version {needed}")


def _check_fields(value, shape, where):
    if unknown := set(value) - {name.rstrip("!") for name in shape}:
        raise ValueError(f"{where} has the unknown field {min(unknown)}")
    for name, inner in shape.items():
        field = value.get(name.rstrip("!"))
        if name.endswith("!") and not field:
            raise ValueError(f"{where}.{name[:-1]} is missing or empty")
        if field is not None:
            _check(field, inner, f"{where}.{name.rstrip('!')}")


def _check(value, shape, where):
    if isinstance(shape, dict) and isinstance(value, dict):
        _check_fields(value, shape, where)
    elif isinstance(shape, list) and isinstance(value, list):
        for index, item in enumerate(value):
            _check(item, shape[0], f"{where}[{index}]")
    elif isinstance(shape, str) and isinstance(value, str):
        if not re.fullmatch(shape, value, re.ASCII):
            raise ValueError(f"{where} is not valid: {value!r}")
    elif type(value) is not shape:
        raise ValueError(f"{where} has the wrong type: {value!r}")


def inject(sandbox, device_ids, machine, folders):
    """Edit `sandbox` for the devices. Hooks must exist on the node, but are not run."""
    known, faults = _scan(machine, folders)
    if missing := [each for each in device_ids if not known.get(each)]:
        message = "; ".join([f"unresolvable CDI devices {', '.join(missing)}", *faults])
        raise ContainerError("CreateContainerError", f"CDI device injection failed: {message}")
    applied = set()
    for each in device_ids:
        file, spec, device = known[each]
        if file not in applied:
            applied.add(file)
            _apply(sandbox, spec.get("containerEdits") or {}, machine)
        _apply(sandbox, device["containerEdits"], machine)


def _scan(machine, folders):
    known, faults = {}, []
    for folder in folders:
        here = {}
        for file in sorted(machine.on_disk(folder).glob("*")):
            if not (parse := {".json": json.loads, ".yaml": yaml.safe_load}.get(file.suffix)):
                continue
            try:
                spec = parse(file.read_text())
                validate(spec)
            except (OSError, ValueError, yaml.YAMLError) as error:
                faults.append(f"{file.name}: {error}")
                continue
            for device in spec["devices"]:
                name = f"{spec['kind']}={device['name']}"
                here[name] = None if name in here else (file, spec, device)
        known |= here
    return known, faults


def _apply(sandbox, edits, machine):
    sandbox.env |= dict(each.split("=", 1) for each in edits.get("env") or ())
    for node in edits.get("deviceNodes") or ():
        if not (node.get("type") and node.get("major")):
            node = _complete(node, machine)
        sandbox.devices[node["path"]] = node
    for mount in edits.get("mounts") or ():
        options = mount.get("options") or []
        if not {"bind", "rbind"} & {*options, mount.get("type")}:
            raise ContainerError("StartError", f"{mount['containerPath']} is not a bind mount")
        source = str(machine.on_disk(mount["hostPath"]))
        sandbox.mounts[os.path.normpath(mount["containerPath"])] = (source, options)
    for hook in edits.get("hooks") or ():
        if not os.access(machine.on_disk(hook["path"]), os.X_OK):
            raise ContainerError("StartError", f"the node has no hook {hook['path']}")


def _complete(node, machine):
    path = node.get("hostPath", node["path"])
    if not (file := machine.on_disk(path)).is_char_device():
        raise ContainerError("CreateContainerError", f"the node's {path} is not a device node")
    number = file.stat().st_rdev
    return {**node, "major": os.major(number), "minor": os.minor(number)}
