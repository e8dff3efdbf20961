"""A running container's start-up, readiness and liveness probes.

A probe that has yet to pass is repeated sooner than its period asks, so that tests do not wait.
Failure takes as long as on a real node.
"""

import contextlib
import http.client
import socket
import threading
import time

from tests.rig.kubelet.runtime.launcher import join_namespaces

_EAGER_SECONDS = {"httpGet": 0.1, "tcpSocket": 0.1, "exec": 0.5}
# Starting the launcher on a busy machine must not count against a probe's own timeout.
_ALLOWANCE_SECONDS = 5


class Prober:
    """`failure` is set when the container should be killed."""

    def __init__(self, spec, container, address):
        self.started = "startupProbe" not in spec
        self.ready = self.started and "readinessProbe" not in spec
        self.failure = None
        self._spec, self._container, self._address = spec, container, address
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self):
        self._stopping.set()
        self._thread.join()

    def _run(self):
        with contextlib.suppress(OSError):  # It may have ended already.
            join_namespaces(self._container.pid, ["net"])
        if not self.started and not self._start_up():
            return
        self.started = True
        readiness, liveness = self._spec.get("readinessProbe"), self._spec.get("livenessProbe")
        self.ready = not readiness
        next_readiness = unready = dead = 0
        next_liveness = time.monotonic() + (_first_delay(liveness) if liveness else 0)
        while (readiness or liveness) and not self._stopping.is_set():
            if readiness and time.monotonic() >= next_readiness:
                unready = unready + 1 if self._fault(readiness) else 0
                self.ready = not unready or (self.ready and unready < readiness["failureThreshold"])
                pause = readiness["periodSeconds"] if self.ready else _eager_seconds(readiness)
                next_readiness = time.monotonic() + pause
            if liveness and time.monotonic() >= next_liveness:
                dead = dead + 1 if (fault := self._fault(liveness)) else 0
                if dead >= liveness["failureThreshold"]:
                    self.failure = f"Liveness probe failed: {fault}"
                    return
                next_liveness = time.monotonic() + liveness["periodSeconds"]
            self._stopping.wait(0.1)

    def _start_up(self):
        probe = self._spec["startupProbe"]
        allowed = _first_delay(probe) + probe["periodSeconds"] * (probe["failureThreshold"] - 1)
        deadline = time.monotonic() + allowed
        while not self._stopping.wait(_eager_seconds(probe)):
            if not (fault := self._fault(probe)):
                return True
            if time.monotonic() > deadline:
                self.failure = f"Startup probe failed: {fault}"
                break
        return False

    def _fault(self, probe):
        timeout = probe["timeoutSeconds"] + _ALLOWANCE_SECONDS
        if "exec" in probe:
            result = self._container.exec(probe["exec"]["command"], timeout_seconds=timeout)
            return result.returncode and (result.stdout + result.stderr or "no output")
        target = probe.get("httpGet") or probe.get("tcpSocket") or probe["grpc"]
        named = {port.get("name"): port["containerPort"] for port in self._spec.get("ports", ())}
        address = (self._address, named.get(target["port"], target["port"]))
        try:
            if "httpGet" not in probe:
                socket.create_connection(address, timeout).close()
                return None
            with contextlib.closing(http.client.HTTPConnection(*address, timeout)) as connection:
                connection.request("GET", target["path"])
                status = connection.getresponse().status
        except (OSError, http.client.HTTPException) as error:
            return repr(error)
        return status >= 400 and f"HTTP status {status}"


def _first_delay(probe):
    return probe.get("initialDelaySeconds", 0) + probe["periodSeconds"]


def _eager_seconds(probe):
    return next((seconds for kind, seconds in _EAGER_SECONDS.items() if kind in probe), 0.5)
