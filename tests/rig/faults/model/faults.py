"""One fault, which strikes at a chosen step of a call and lasts until the call is over."""

import errno
import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from dra_driver.kube.errors import Unavailable
from dra_driver.problems import ProblemError
from tests.rig.faults.steps import side_effect

_NEEDS_SPACE = ("create", "write", "mkdir")
_active = []


class Killed(BaseException):
    """Raised again at every later step, so that no handler gets to tidy up."""


@dataclass(frozen=True)
class Fault:
    what: str  # "kill", "api", "lost-reply", "disk" or "gpu"
    after: int = 0  # how many of the steps that it could strike still succeed


class _Striking:
    def __init__(self, fault):
        self.what, self.left = fault.what, fault.after

    def strikes(self, what):
        if what == self.what:
            self.left -= 1
            return self.left < 0
        return False


@contextmanager
def in_force(fault):
    _watch_files()
    _active[:] = [_Striking(fault)] if fault else []
    try:
        yield
    finally:
        _active.clear()


@contextmanager
def suspended():
    """For what the rest of the node does while the plugin waits."""
    before, _active[:] = list(_active), []
    try:
        yield
    finally:
        _active[:] = before


def step(what, *, changes=True):
    """The fakes call this before they act."""
    for fault in _active:
        if changes and fault.strikes("kill"):
            raise Killed
        if fault.strikes(what):
            raise {
                "disk": OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
                "gpu": ProblemError("GpuSettingFailed", "the GPU does not answer", "wait"),
            }.get(what, Unavailable("the API server did not answer"))


@cache
def _watch_files():
    def hook(event, arguments):
        words = _active and side_effect(event, arguments)
        if words and not (event == "os.mkdir" and os.path.isdir(arguments[0])):
            step("disk" if words.startswith(_NEEDS_SPACE) else "file")

    sys.addaudithook(hook)
