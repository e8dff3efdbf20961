"""HTTP /healthz and /readyz, for the kubelet's probes."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any


@contextmanager
def serve_probes(
    address: str, port: int, *, ready: Callable[[], bool], live: Callable[[], bool] = lambda: True
) -> Iterator[None]:
    """Serves for the length of the `with` block. A negative port serves nothing."""
    if port < 0:
        yield
        return
    checks = {"/healthz": live, "/readyz": ready}

    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            check = checks.get(self.path)
            self.send_response(404 if check is None else 200 if check() else 503)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, format: str, *args: Any) -> None:
            pass

    # HTTPServer would look its own name up in DNS, which a node may not have yet.
    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        allow_reuse_address = True
        daemon_threads = True

    with Server((address, port), Handler) as server:
        threading.Thread(target=server.serve_forever, name="probes", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
