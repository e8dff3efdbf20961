"""Which kubeconfig and which namespace kubectl would use."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def find_kubeconfig(given: str | None) -> str | None:
    """None leaves it to a pod's service account."""
    usual = os.path.expanduser("~/.kube/config")
    return given or os.environ.get("KUBECONFIG") or (usual if os.path.exists(usual) else None)


def default_namespace(kubeconfig: str | None, context: str | None) -> str:
    if kubeconfig is None:
        with suppress(OSError):
            return _POD_NAMESPACE.read_text().strip()
    # Of several files, the first that sets a thing wins.
    configs = [_read(path) for path in (kubeconfig or "").split(os.pathsep) if path]
    context = context or next(filter(None, (it.get("current-context") for it in configs)), None)
    for config in configs:
        for entry in config.get("contexts") or ():
            if entry.get("name") == context:
                return str((entry.get("context") or {}).get("namespace") or "default")
    return "default"


def _read(path: str) -> dict[str, Any]:
    try:
        return yaml.safe_load(Path(path).expanduser().read_bytes()) or {}
    except FileNotFoundError:
        return {}
