"""The parent's end of an NVML child: concurrent requests, each with a future."""

import importlib.util
import itertools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

_EXIT_WAIT_SECONDS = 2.0


class NvmlCallError(Exception):
    def __init__(self, code: int, text: str) -> None:
        super().__init__(text)
        self.code, self.text = code, text


class ChildGoneError(Exception):
    """The child ended before it answered."""


class ChildProcess:
    def __init__(self, on_event: Callable[[dict[str, Any]], None]) -> None:
        self._on_event = on_event
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._pending: dict[int, Future[Any]] = {}
        self._ending: str | None = None
        requests, self._requests = os.pipe()
        # A child that has stopped reading must not be able to block its parent.
        os.set_blocking(self._requests, False)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-S", "-m", "dra_driver.nvml.child"],
                stdin=requests,
                stdout=subprocess.PIPE,
                env={**os.environ, "PYTHONPATH": _import_path()},
                start_new_session=True,
            )
        except OSError as error:
            os.close(self._requests)
            raise ChildGoneError(f"its process could not start ({error})") from error
        finally:
            os.close(requests)
        self._reader = threading.Thread(target=self._read, name="nvml-replies", daemon=True)
        self._reader.start()

    @property
    def is_usable(self) -> bool:
        return self._ending is None

    @property
    def has_exited(self) -> bool:
        """A process that is stuck inside the kernel's driver outlives even SIGKILL."""
        return self._process.poll() is not None

    def request(self, operation: str, **arguments: object) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self._ending is not None:
                future.set_exception(ChildGoneError(self._ending))
                return future
            number = next(self._ids)
            self._pending[number] = future
            message = {"id": number, "operation": operation, "arguments": arguments}
            # If this fails, the reader is about to fail the future, or the caller's wait ends.
            with suppress(OSError):
                os.write(self._requests, json.dumps(message).encode() + b"\n")
        return future

    def close(self) -> None:
        self._end("its process was stopped")
        self._process.kill()
        self._reader.join(_EXIT_WAIT_SECONDS)

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as replies:
            for line in replies:
                if line.endswith(b"\n"):
                    self._dispatch(json.loads(line))
        status = self._process.wait()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        self._end(f"its process {how}")

    def _dispatch(self, message: dict[str, Any]) -> None:
        if "event" in message:
            self._on_event(message["event"])
            return
        with self._lock:
            future = self._pending.pop(message["id"], None)
        if future is None:
            return
        if "error" in message:
            future.set_exception(NvmlCallError(**message["error"]))
        else:
            future.set_result(message["result"])

    def _end(self, how: str) -> None:
        with self._lock:
            if self._ending is not None:
                return
            self._ending = how
            os.close(self._requests)
            abandoned, self._pending = self._pending, {}
        for future in abandoned.values():
            future.set_exception(ChildGoneError(how))


def _import_path() -> str:
    """The child skips `site`, to start faster, so it is told where its two imports are."""
    folders = [Path(__file__).parents[2]]
    if (spec := importlib.util.find_spec("pynvml")) and spec.origin:
        folders.append(Path(spec.origin).parent)
    return os.pathsep.join(map(str, folders))
