"""Starts a control daemon as a claim would, in a folder that no client knows.

With no client it starts no server, so the GPU and the daemons of running claims are not touched.
"""

import tempfile
from pathlib import Path

from dra_driver.driver_root import DriverFiles
from dra_driver.supervisor.daemon.limits import Limits
from dra_driver.supervisor.daemon.process import DaemonPlan, start_daemon

# Only a server looks at the devices.
_NO_DEVICE = "GPU-00000000-0000-0000-0000-000000000000"


def try_daemon(files: DriverFiles) -> bool:
    """Whether it has multi-user mode. Raises a ProblemError unless it starts and takes limits."""
    with _short_temporary_folder() as folder:
        plan = DaemonPlan(
            pipe_directory=Path(folder, "pipe"),
            private_directory=Path(folder, "private"),
            devices=(_NO_DEVICE,),
            limits=Limits(thread_percentage=50, memory_mib=(1024,)),
            multi_user=True,
        )
        plan.pipe_directory.mkdir()
        daemon = start_daemon(files, plan)
        daemon.kill()
        return daemon.plan.multi_user


def _short_temporary_folder() -> tempfile.TemporaryDirectory[str]:
    # TMPDIR can be too long for a socket's address, and a pod's /tmp can be read-only.
    try:
        return tempfile.TemporaryDirectory(prefix="gpu-dra-doctor-", dir="/tmp")
    except OSError:
        return tempfile.TemporaryDirectory(prefix="gpu-dra-doctor-", dir="/dev/shm")
