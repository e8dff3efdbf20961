"""Polling, which the rig and the tests use in place of sleeps."""

import time


def wait_for(condition, what, timeout_seconds=60, interval_seconds=0.1):
    """Return the first true value of `condition()`.

    `what` completes "timed out waiting for ...". It may be a function, to describe the last state.
    """
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            described = what() if callable(what) else what
            raise TimeoutError(f"timed out after {timeout_seconds:g} s waiting for {described}")
        time.sleep(interval_seconds)
    return result
