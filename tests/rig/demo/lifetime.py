"""How the demo ends: tidily on a signal, or with KEEP=1 not yet."""

import ctypes
import os
import signal
import sys

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1


def interrupt_on_signals():
    """The first signal raises KeyboardInterrupt. Later ones must not cut the clean-up short."""

    def interrupt(*_):
        ignore_signals()
        raise KeyboardInterrupt

    for number in _SIGNALS:
        signal.signal(number, interrupt)


def ignore_signals():
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)


def fork_keeper():
    """Go on in a child, and return `detach(status)`, which gives the shell its prompt back.

    The stand-in kubelet is a part of this process, so the process must stay for as long as the
    cluster does. Call this before any thread starts.
    """
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        for number in _SIGNALS:
            signal.signal(number, lambda *_: os.kill(child, signal.SIGTERM))
        status = os.read(reader, 1)
        sys.exit(status[0] if status else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.close(reader)
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)

    def detach(status):
        libc.prctl(_PR_SET_PDEATHSIG, 0)
        os.setsid()
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(nothing, stream)
        os.write(writer, bytes([status]))

    return detach
