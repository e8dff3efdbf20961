"""Tells the side effects among Python's audit events, so that the product needs no hooks."""

import os

_WRITING = os.O_WRONLY | os.O_RDWR
_ON_FILES = {"os.rename", "os.link", "os.remove", "os.mkdir", "os.rmdir"}
_CHANGING_VERBS = (b"POST ", b"PUT ", b"PATCH ", b"DELETE ")


def side_effect(event, arguments):
    """Words for what is about to happen, or None if it changes nothing."""
    if event == "open":
        path, _, flags = arguments
        if isinstance(path, int):
            return "write"  # to a file that was just created, and is empty
        return f"create {os.fsdecode(path)}" if flags & _WRITING else None
    if event in _ON_FILES:
        return f"{event.removeprefix('os.')} {os.fsdecode(arguments[0])}"
    if event == "subprocess.Popen":
        return f"run {arguments[0]}"
    if event == "http.client.send":
        data = arguments[1]
        if isinstance(data, bytes) and data.startswith(_CHANGING_VERBS):
            return data.partition(b" HTTP/")[0].decode()
    return None
