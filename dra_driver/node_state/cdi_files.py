"""The CDI spec files of prepared claims."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from dra_driver.node_state.files import TEMPORARY_SUFFIX, not_writable, replace_file

CDI_KIND = "k8s.gpu.nvidia.com/claim"
_PREFIX = "k8s.gpu.nvidia.com-claim_"


class CdiFiles:
    """NVIDIA's driver names its specs alike, but ends them in .yaml."""

    def __init__(self, cdi_root: Path) -> None:
        self._folder = cdi_root

    def path(self, uid: str) -> Path:
        return self._folder / f"{_PREFIX}{uid}.json"

    def uids(self) -> set[str]:
        return {path.stem.removeprefix(_PREFIX) for path in self._folder.glob(f"{_PREFIX}*.json")}

    def read(self, uid: str) -> dict[str, Any] | None:
        try:
            spec = json.loads(self.path(uid).read_bytes())
        except (OSError, ValueError):
            return None
        return spec if isinstance(spec, dict) else None

    def write(self, uid: str, spec: dict[str, Any]) -> None:
        self.write_encoded(uid, json.dumps(spec).encode())

    def write_encoded(self, uid: str, spec: bytes) -> None:
        path = self.path(uid)
        with suppress(OSError), open(path, "rb") as file:
            if file.read() == spec:
                return  # each write makes the runtime read every spec again
        try:
            if not os.path.isdir(self._folder):
                self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise not_writable(self._folder, error) from error
        # Not durable: a spec is of no use after a reboot, and is written again.
        replace_file(path, spec, durable=False, mode=0o644)

    def remove(self, uid: str) -> None:
        path = self.path(uid)
        try:
            path.with_name(path.name + TEMPORARY_SUFFIX).unlink(missing_ok=True)
            path.unlink(missing_ok=True)
        except OSError as error:
            raise not_writable(path, error) from error
