"""Passing on one GPU's XID and ECC events."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from dra_driver.nvml import codes
from dra_driver.nvml.child.reading import Json, Reading, failure

_WAIT_MILLISECONDS = 30_000
_RETRY_SECONDS = 1.0
_WHOLE_GPU = 0xFFFFFFFF


class EventListener:
    """Has an event set of its own, so that a lost GPU cannot spoil the wait for another."""

    def __init__(self, handle: Any, uuid: str, send: Callable[[Json], None]) -> None:
        self._handle, self._uuid, self._send = handle, uuid, send
        self._events: Any = None
        self._listening = False
        self._wait_failure: Json | None = None

    def ensure_listening(self, reading: Reading) -> None:
        if not self._listening:
            reading.get("events", self._listen)
        if wait_failure := self._wait_failure:
            reading.gaps.append({"subject": "events", **wait_failure})

    def _listen(self) -> None:
        self._events = self._events or pynvml.nvmlEventSetCreate()
        # One type at a time: a GPU without ECC would refuse both together.
        pynvml.nvmlDeviceRegisterEvents(
            self._handle, pynvml.nvmlEventTypeXidCriticalError, self._events
        )
        Reading().get(
            "ecc",
            pynvml.nvmlDeviceRegisterEvents,
            self._handle,
            pynvml.nvmlEventTypeDoubleBitEccError,
            self._events,
        )
        self._listening = True
        # Ends with the process, as the call that it waits in cannot be cancelled.
        threading.Thread(target=self._forward, daemon=True).start()

    def _forward(self) -> None:
        while True:
            try:
                # A short wait after a failure, so that its end is seen soon.
                limit = 1 if self._wait_failure else _WAIT_MILLISECONDS
                event = pynvml.nvmlEventSetWait(self._events, limit)
            except pynvml.NVMLError as error:
                self._wait_failure = None if error.value == codes.TIMEOUT else failure(error)
                if self._wait_failure:
                    time.sleep(_RETRY_SECONDS)
                continue
            self._pass_on(event)

    def drain(self) -> None:
        """Passes on what is queued already."""
        with suppress(pynvml.NVMLError):
            while self._listening:
                self._pass_on(pynvml.nvmlEventSetWait(self._events, 0))

    def _pass_on(self, event: Any) -> None:
        is_xid = event.eventType == pynvml.nvmlEventTypeXidCriticalError
        on_instance = is_xid and event.gpuInstanceId != _WHOLE_GPU
        self._send(
            {
                "uuid": self._uuid,
                "xid": event.eventData if is_xid else None,
                "gpu_instance_id": event.gpuInstanceId if on_instance else None,
            }
        )
