"""Finds NVIDIA's programs, and links them into the daemon's private folder.

The search and its imports would be an eighth of a supervisor's memory, for as long as the claim
lives. So they are imported late, and the supervisor leaves them to a child that then exits.
"""

from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath

from dra_driver.problems import ProblemError
from dra_driver.supervisor.child import NoAnswer, in_child
from dra_driver.supervisor.daemon import failures
from dra_driver.supervisor.daemon.control import CONTROL_PROGRAM

TYPE_CHECKING = False  # spares the import of `typing`
if TYPE_CHECKING:
    from dra_driver.driver_root import DriverFiles

REQUIRED_FILES = (CONTROL_PROGRAM, "nvidia-cuda-mps-server", "libcuda.so.1")


@dataclass(frozen=True)
class Programs:
    host_path: str  # of the control program
    local_path: str
    environment: dict[str, str]  # finds the links, and names the log folder


def link_programs(files: "DriverFiles", folder: Path) -> Programs:
    """Makes `folder` anew. Any UID must be able to reach it."""
    import shutil

    from dra_driver.driver_root import link_privately

    control, *_ = [files.require(name) for name in REQUIRED_FILES]
    shutil.rmtree(folder, ignore_errors=True)
    logs = folder / "log"
    logs.mkdir(parents=True)
    folder.chmod(0o755)
    logs.chmod(0o1777)
    environment = {**link_privately(files, folder), "CUDA_MPS_LOG_DIRECTORY": str(logs)}
    return Programs(str(control.host_path), str(control.local_path), environment)


def search_and_link(host_root: str, local_root: Path, folder: Path) -> Programs:
    """In a child process. The roots are the driver's: on the node, and as this process sees it."""
    try:
        fields = in_child(lambda: _search(host_root, local_root, folder))
    except NoAnswer as ended:
        raise ProblemError.of(failures.search_failed(ended.status)) from None
    if "reason" in fields:
        raise ProblemError(**fields)
    return Programs(**fields)


def _search(host_root: str, local_root: Path, folder: Path) -> dict[str, object]:
    from dra_driver.driver_root import DriverRoot, inspect_driver_root

    try:
        files = inspect_driver_root(DriverRoot(PurePosixPath(host_root), local_root))
        return asdict(link_programs(files, folder))
    except ProblemError as error:
        return asdict(error.problem)
    except OSError as error:
        return asdict(failures.cannot_set_up(error))
