"""A small HTTP server, and on it /healthz and /readyz for the kubelet's probes."""

import logging
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple

log = logging.getLogger(__name__)


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    content_type: str = "text/plain"


@contextmanager
def serve_probes(
    address: str, port: int, *, ready: Callable[[], bool], live: Callable[[], bool] = lambda: True
) -> Iterator[None]:
    """Serves for the length of the `with` block. A negative port serves nothing."""
    if port < 0:
        yield
        return
    routes = {
        "/healthz": lambda: Reply(200 if live() else 503),
        "/readyz": lambda: Reply(200 if ready() else 503),
    }
    with serve_http(address, port, routes):
        yield


@contextmanager
def serve_http(
    address: str, port: int, routes: Mapping[str, Callable[[], Reply]]
) -> Iterator[None]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            reply = routes.get(self.path.partition("?")[0], lambda: Reply(404))()
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.content_type)
            self.send_header("Content-Length", str(len(reply.body)))
            self.end_headers()
            self.wfile.write(reply.body)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    # HTTPServer would look its own name up in DNS, which a node may not have yet.
    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        allow_reuse_address = True
        daemon_threads = True

        def handle_error(self, request: Any, client_address: Any) -> None:
            if not isinstance(sys.exception(), OSError):  # which is a caller that gave up
                log.exception("cannot answer an HTTP request")

    try:
        server = Server((address, port), Handler)
    except OSError as error:
        raise OSError(f"cannot listen on port {port} of {address}: {error.strerror}") from error
    with server:
        threading.Thread(target=server.serve_forever, name="http", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
