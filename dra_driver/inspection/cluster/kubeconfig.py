"""Which kubeconfig and which namespace kubectl would use."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from dra_driver.inspection.cluster.reader import LookupFailed
from dra_driver.inspection.wording import listed

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def find_kubeconfig(given: str | None) -> str | None:
    """None leaves it to a pod's service account."""
    usual = os.path.expanduser("~/.kube/config")
    return given or os.environ.get("KUBECONFIG") or (usual if os.path.exists(usual) else None)


def default_namespace(kubeconfig: str | None, context: str | None) -> str:
    """Raises LookupFailed for a context that is named and not there."""
    if kubeconfig is None and not context:
        with suppress(OSError):
            return _POD_NAMESPACE.read_text().strip()
    # Of several files, the first that sets a thing wins.
    configs = [_read(path) for path in (kubeconfig or "").split(os.pathsep) if path]
    current = next(filter(None, (it.get("current-context") for it in configs)), None)
    entries = [entry for config in configs for entry in config.get("contexts") or ()]
    for entry in entries:
        if entry.get("name") == (context or current):
            return str((entry.get("context") or {}).get("namespace") or "default")
    if context:
        names = listed((entry.get("name") for entry in entries), 8) or "none"
        raise LookupFailed(f"the kubeconfig has no context {context}; it has {names}")
    return "default"


def _read(path: str) -> dict[str, Any]:
    """What cannot be read is left for the client to report."""
    try:
        config = yaml.safe_load(Path(path).expanduser().read_bytes())
    except (OSError, yaml.YAMLError):
        return {}
    return config if isinstance(config, dict) else {}
