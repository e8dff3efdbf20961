"""The checks. They call what the plugin and the supervisor call, and so give the same reasons."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dra_driver.doctor.mps_trial import try_daemon
from dra_driver.driver_root import (
    DriverFiles,
    DriverLocation,
    Kernel,
    catalog,
    inspect_location,
    locate_driver,
)
from dra_driver.models.inventory import Inventory
from dra_driver.nvml.reasons import NvmlReason
from dra_driver.nvml.session import read_inventory
from dra_driver.problems import Problem, ProblemError
from dra_driver.supervisor.daemon import failures
from dra_driver.supervisor.daemon.process import REQUIRED_FILES

_PLAIN_FILES = (catalog.NVML, catalog.CUDA, "nvidia-smi")
_LISTED_FILES = tuple(dict.fromkeys(_PLAIN_FILES + REQUIRED_FILES))


@dataclass(frozen=True, kw_only=True)
class Report:
    files: DriverFiles | None  # None: no part of a driver was found
    inventory: Inventory | None  # None: NVML cannot start
    mps: str  # how the trial went
    problems: tuple[Problem, ...]

    @property
    def paths(self) -> dict[str, str | None]:
        found = {name: self.files.find(name) if self.files else None for name in _LISTED_FILES}
        return {name: str(file.host_path) if file else None for name, file in found.items()}

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": not self.problems,
            "files": self.paths,
            "problems": [asdict(problem) for problem in self.problems],
        }


def examine(
    location: DriverLocation,
    *,
    alt_proc_devices: str | None = None,
    wants_mps: bool = True,
    carves: bool = False,
) -> Report:
    problems: list[Problem] = []
    files: DriverFiles | None
    inventory = None
    try:
        files = locate_driver(location)
    except ProblemError as error:
        problems.append(error.problem)
        files = _find_part_of_a_driver(location)
    else:
        with _noting(problems):
            inventory, of_gpus = read_inventory(files, location.host_root)
            # A GPU that is carved on demand has no MIG device while it is idle.
            problems += [
                it for it in of_gpus if not carves or it.reason != NvmlReason.NO_MIG_DEVICES
            ]
            # Only with NVML running, since without the main module this is a mere symptom.
            problems += Kernel(location.host_root, alt_proc_devices).problems(files)
    if files:
        for name in _LISTED_FILES if wants_mps else _PLAIN_FILES:
            if name != catalog.NVML:
                with _noting(problems):
                    files.require(name)
    mps = _check_mps(files, problems) if wants_mps else "switched off by the MPSSupport gate"
    return Report(files=files, inventory=inventory, mps=mps, problems=tuple(problems))


def _check_mps(files: DriverFiles | None, problems: list[Problem]) -> str:
    if files is None or not all(map(files.find, REQUIRED_FILES)):
        return "not tried, as files are missing"
    if absent := [folder for folder in files.runtime_folders if not Path(folder).exists()]:
        return f"not tried, as its programs need {absent[0]}; run this on the node itself"
    try:
        has_multi_user = try_daemon(files)
    except ProblemError as error:
        problems.append(error.problem)
    except OSError as error:
        problems.append(failures.cannot_set_up(error))
    else:
        mode = "has" if has_multi_user else "has no"
        return f"the control daemon starts, takes limits, and {mode} multi-user mode"
    return "the control daemon does not work"


def _find_part_of_a_driver(location: DriverLocation) -> DriverFiles | None:
    """Of the roots that lack NVML, the one with most of the rest."""
    best = max(inspect_location(location), key=_count_listed, default=None)
    return best if best and _count_listed(best) else None


def _count_listed(files: DriverFiles) -> int:
    return sum(files.find(name) is not None for name in _LISTED_FILES)


@contextmanager
def _noting(problems: list[Problem]) -> Iterator[None]:
    try:
        yield
    except ProblemError as error:
        problems.append(error.problem)
