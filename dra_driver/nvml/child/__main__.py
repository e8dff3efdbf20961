"""Answers requests, one JSON object a line, until the parent closes the pipe or dies."""

import json
import os
import sys
import threading

import pynvml

from dra_driver.nvml import codes
from dra_driver.nvml.child.operations import Operations
from dra_driver.nvml.child.reading import Json, failure


class _Server:
    def __init__(self) -> None:
        # NVIDIA's library may print, so the replies get a descriptor of their own.
        self._replies = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self._lock = threading.Lock()
        self._operations = Operations(lambda event: self._send({"event": event}))

    def serve(self) -> None:
        for line in sys.stdin:
            threading.Thread(target=self._answer, args=(json.loads(line),), daemon=True).start()

    def _answer(self, request: Json) -> None:
        try:
            operation = getattr(self._operations, request["operation"])
            reply = {"result": operation(**request["arguments"])}
        except pynvml.NVMLError as error:
            reply = {"error": failure(error)}
        except OSError as error:
            reply = {"error": {"code": codes.LIBRARY_NOT_FOUND, "text": str(error)}}
        except Exception as error:
            reply = {"error": {"code": codes.UNKNOWN, "text": repr(error)}}
        self._send({"id": request["id"], **reply})

    def _send(self, message: Json) -> None:
        with self._lock:
            print(json.dumps(message), file=self._replies, flush=True)


if __name__ == "__main__":
    _Server().serve()
    # An orderly exit would wait for the library's destructors, and so for a hung call.
    os._exit(0)
