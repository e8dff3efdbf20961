"""Asks whether the daemon is alive without using up its one control session."""

import os
import socket
import stat
import sys


def greeter_of(pipe_directory: str | os.PathLike[str], timeout_seconds: float) -> int | None:
    """The PID of whoever greets a new client in this folder, or None if nobody does.

    The daemon speaks first on every connection, from the loop that admits CUDA clients.
    """
    try:
        entry = os.open(os.path.join(pipe_directory, "control"), os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        if not stat.S_ISSOCK(os.fstat(entry).st_mode):
            return None
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(timeout_seconds)
            # Through the descriptor, as a tenant could swap the name for a link by now.
            connection.connect(f"/proc/self/fd/{entry}")
            if not connection.recv(64):
                return None
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            return int.from_bytes(credentials[:4], sys.byteorder)
    except OSError:
        return None
    finally:
        os.close(entry)
