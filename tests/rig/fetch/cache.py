"""Where the rig keeps what it downloads and builds: outside the checkout, shared by all runs."""

import fcntl
import os
import shutil
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[3]


def cache_root():
    if configured := os.environ.get("GPU_DRA_CACHE"):
        return Path(configured)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpu-dra-driver"


def cached(name, build):
    """Return the folder `name`, calling `build(folder)` first unless a run has completed it.

    Put a version or a hash of the inputs in `name`. The folder is built in place, because conda
    packages and some programs record their own path.
    """
    root = cache_root()
    root.mkdir(parents=True, exist_ok=True)
    folder, done = root / name, root / f"{name}.done"
    with open(root / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done.exists() and folder.is_dir()):
            done.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            done.touch()
    return folder
