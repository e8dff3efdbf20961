"""A pod's volumes, and the other things that it reads from the API server."""

import base64
import re
from pathlib import Path

from tests.rig.kubelet.runtime.container import ContainerError

_HOST_PATH_TESTS = {
    "Directory": Path.is_dir,
    "File": Path.is_file,
    "Socket": Path.is_socket,
    "CharDevice": Path.is_char_device,
    "BlockDevice": Path.is_block_device,
}


def set_up(pod, folder, machine, plane):
    """Return each volume's folder on this machine. The name "" stands for the pod's /dev/shm."""
    shm = {"name": "", "emptyDir": {"medium": "Memory", "sizeLimit": "64Mi"}}
    sources = {}
    for volume in [*pod["spec"].get("volumes", ()), shm]:
        name = volume["name"]
        (kind,) = set(volume) - {"name"}
        sources[name] = here = folder / f"volume-{name}"
        try:
            if kind == "hostPath":
                sources[name] = _host_path(volume[kind], machine)
            elif kind == "emptyDir":
                _empty_dir(volume[kind], here, machine)
            else:
                parts = volume[kind]["sources"] if kind == "projected" else [{kind: volume[kind]}]
                _write(here, parts, volume[kind].get("defaultMode", 0o644), pod, plane)
        except (OSError, LookupError) as error:
            message = f'MountVolume.SetUp failed for volume "{name}": {error}'
            raise ContainerError("FailedMount", message) from error
    return sources


def stored_data(api, kind, reference, namespace):
    """The bytes under each key of the configMap or secret that `reference` names."""
    name = reference.get("name") or reference["secretName"]
    found = api.get(f"{kind.lower()}s", name, namespace)
    if not found and not reference.get("optional"):
        raise LookupError(f'{kind} "{name}" not found')
    decode = base64.b64decode if kind == "secret" else str.encode
    return {key: decode(value) for key, value in (found or {}).get("data", {}).items()}


def field(pod, reference):
    """The value of a downward API reference such as `spec.nodeName` or `metadata.labels['a']`."""
    path, key = re.fullmatch(r"([\w.]+)(?:\['(.*)'\])?", reference["fieldPath"]).groups()
    section, name = path.split(".")
    value = pod[section].get(name, {})
    if key:
        return value.get(key, "")
    if isinstance(value, dict):
        return "\n".join(f'{key}="{text}"' for key, text in value.items())
    return ",".join(each["ip"] for each in value) if isinstance(value, list) else value


def _host_path(source, machine):
    seen, kind = machine.path(source["path"]), source.get("type", "")
    if kind == "DirectoryOrCreate":
        seen.mkdir(parents=True, exist_ok=True)
    elif kind == "FileOrCreate" and not seen.exists():
        seen.touch()
    elif kind and not _HOST_PATH_TESTS[kind.removesuffix("OrCreate")](seen):
        raise OSError(f"hostPath type check failed: {source['path']} is not a {kind.lower()}")
    elif not seen.exists():
        seen.mkdir(parents=True)  # As containerd does.
    return machine.on_disk(source["path"])


def _empty_dir(source, folder, machine):
    folder.mkdir(exist_ok=True)
    folder.chmod(0o777)
    if source.get("medium") == "Memory":
        size = source.get("sizeLimit")
        machine.mount_tmpfs(folder, f"size={_bytes(size) if size else '50%'}")


def _bytes(quantity):
    """The API server has put the quantity in canonical form: whole, with at most a suffix."""
    number, unit, binary = re.fullmatch(r"(\d+(?:e\d+)?)([kKMGTP]?)(i?)", quantity).groups()
    return int(float(number)) * (1024 if binary else 1000) ** " KMGTP".index(unit.upper() or " ")


def _write(folder, parts, mode, pod, plane):
    folder.mkdir(exist_ok=True)
    folder.chmod(0o755)
    for part in parts:
        ((kind, source),) = part.items()
        for name, content in _files(kind, source, pod, plane).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
            (folder / name).chmod(mode)


def _files(kind, source, pod, plane):
    meta = pod["metadata"]
    if kind == "serviceAccountToken":
        token = plane.service_account_token(
            meta["namespace"],
            pod["spec"]["serviceAccountName"],
            boundObjectRef={"kind": "Pod", "name": meta["name"], "uid": meta["uid"]},
        )
        return {source["path"]: token.encode()}
    if kind == "downwardAPI":
        return {each["path"]: field(pod, each["fieldRef"]).encode() for each in source["items"]}
    if kind not in ("configMap", "secret"):
        raise LookupError(f"the stand-in kubelet has no {kind} volumes")
    data = stored_data(plane.api, kind, source, meta["namespace"])
    if data and "items" in source:
        return {each["path"]: data[each["key"]] for each in source["items"]}
    return data
