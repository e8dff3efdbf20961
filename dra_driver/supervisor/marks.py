"""Names in the status folder. The two marks count only while a supervisor has them locked."""

import fcntl
import os

RUNNING = "running"
READY = "ready"
PRIVATE_FOLDER = "private"  # links to NVIDIA's programs and libraries


def is_held(path: str | os.PathLike[str]) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return False
    try:
        # Shared, so that two readers do not take each other for the supervisor.
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
