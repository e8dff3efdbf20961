"""The few Python packages that these checks need, on a machine that may have no network."""

import importlib
import importlib.util
import os
import platform
import re
import subprocess
import sys

from tests.rig.fetch.cache import CHECKOUT

DISTRIBUTIONS = {"pynvml": "nvidia-ml-py", "pydantic": "pydantic"}


class MissingDependency(Exception):
    pass


def provide_dependencies(folder):
    """Installs what is missing into `folder`, from the wheels in $WHEELS."""
    missing = [
        _pinned(name)
        for module, name in DISTRIBUTIONS.items()
        if importlib.util.find_spec(module) is None
    ]
    paths = [str(CHECKOUT)]
    if missing:
        if not (wheels := os.environ.get("WHEELS")):
            raise MissingDependency(_advice(missing, f"{sys.executable} lacks"))
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index"]
        install += ["--find-links", wheels, "--target", folder, *missing]
        result = subprocess.run(install, capture_output=True, text=True)
        if result.returncode:
            cause = f"{result.stderr.strip()}\nFrom {wheels}, pip could not install"
            raise MissingDependency(_advice(missing, cause))
        paths.append(str(folder))
        sys.path.insert(1, str(folder))
        importlib.invalidate_caches()
    # For the supervisor and the NVML reader, which are processes of their own.
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([*paths, *inherited])


def _pinned(name):
    lock = (CHECKOUT / "requirements/runtime.txt").read_text()
    return re.search(rf"(?m)^{name}==\S+", lock)[0]


def _advice(missing, cause):
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return (
        f"{cause} {' and '.join(missing)}. On a machine with a network, run\n"
        f"  pip download --dest wheels --only-binary :all: --python-version {version} "
        f"--platform manylinux2014_{platform.machine()} {' '.join(missing)}\n"
        "then bring that folder here, and run\n"
        "  make test-gpu WHEELS=wheels\n"
        "Or name a Python that has them, with PYTHON=."
    )
