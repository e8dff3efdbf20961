"""The system calls that Python's `os` lacks."""

import ctypes
import os
import signal
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_prctl = _libc.prctl  # looked up now, since a child must not take the loader's lock after a fork

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_CLONE_NEWNS = 0x20000
_MS_REMOUNT = 0x20
_MS_NOSYMFOLLOW = 0x100
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_SLAVE = 0x80000
_ST_NOSYMFOLLOW = 0x2000


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def adopt_orphans() -> None:
    """With hostPID we are not PID 1, and could not otherwise wait for a dead daemon's servers."""
    _check(_prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)))


def disarm_links_in(folder: Path) -> None:
    """From now on, links and device nodes in `folder` do not work for us or for our children.

    Needs CAP_SYS_ADMIN, and for links Linux 5.10. Call it before any thread is started.
    """
    path = os.fsencode(folder)
    _check(_libc.unshare(_CLONE_NEWNS))
    _mount(None, b"/", _MS_REC | _MS_SLAVE)
    _mount(path, path, _MS_BIND)
    inert = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC | _MS_NOSYMFOLLOW
    _mount(None, path, _MS_REMOUNT | _MS_BIND | inert)
    if not os.statvfs(folder).f_flag & _ST_NOSYMFOLLOW:
        raise OSError("this kernel has no nosymfollow mounts")


def _mount(source: bytes | None, target: bytes, flags: int) -> None:
    _check(_libc.mount(source, target, None, ctypes.c_ulong(flags), None))


def _check(result: int) -> None:
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
