"""A loopback proxy in front of the API server, which fails on demand."""

import contextlib
import json
import socket
import ssl
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import urllib3

_PASSED_ON = ("Authorization", "Accept", "Content-Type")
_EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired"}}


@dataclass
class Failure:
    """A `status` of 0 drops the connection. With `after_effect`, the server acts first."""

    status: int = 0
    times: float = float("inf")
    path: str = ""  # a part of the paths to which it applies
    method: str = ""
    retry_after_seconds: int = 0
    after_effect: bool = False


class ApiProxy:
    """Use as a context manager. Set `failure` at any time. It serves the plane's certificate."""

    def __init__(self, plane):
        self.failure = None
        self.revoked = set()  # tokens
        self.requests = []  # (method, path, status) of the latest
        self.upstream = plane.url
        self.pool = urllib3.PoolManager(ca_certs=str(plane.ca_file), retries=False, maxsize=16)
        self.watches = set()
        self._lock = threading.Lock()
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(plane.folder / "server.crt", plane.folder / "server.key")
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.port = self._server.server_port

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self.end_watches()
        self.pool.clear()

    @contextlib.contextmanager
    def down(self):
        self.failure = Failure()
        self.end_watches()
        try:
            yield
        finally:
            self.failure = None

    def end_watches(self, *, expired=False):
        for watch in list(self.watches):
            watch.end(expired)

    def hang_watches(self):
        """Those that are open stay so, and pass nothing on."""
        for watch in list(self.watches):
            watch.hanging = True

    def failure_for(self, method, path, token):
        if token in self.revoked:
            return Failure(401)
        with self._lock:
            failure = self.failure
            if failure and failure.times > 0 and failure.path in path and failure.method in method:
                failure.times -= 1
                return failure
        return None

    def note(self, *request):
        with self._lock:
            self.requests = [*self.requests[-499:], request]


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def finish_request(self, request, address):
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with (
            contextlib.suppress(OSError, urllib3.exceptions.HTTPError),
            self.proxy.tls.wrap_socket(request, server_side=True) as secured,
        ):
            super().finish_request(secured, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    hanging = expired = False

    def log_message(self, *_):
        pass

    def relay(self):
        proxy = self.server.proxy
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").partition(" ")[2]
        failure = proxy.failure_for(self.command, self.path, token)
        if not failure or failure.after_effect:
            headers = {name: self.headers[name] for name in _PASSED_ON if name in self.headers}
            url = proxy.upstream + self.path
            self.answer = proxy.pool.urlopen(
                self.command, url, body=body, headers=headers, preload_content=False
            )
        proxy.note(self.command, self.path, (failure or self.answer).status)
        if failure:
            if failure.after_effect:
                self.answer.close()
            self._fail(failure)
        elif "watch=true" in self.path and self.answer.status == 200:
            self._stream(proxy.watches)
        else:
            self._send(self.answer.status, self.answer.data)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def end(self, expired):
        self.expired = expired
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            self.answer.shutdown()

    def _fail(self, failure):
        if failure.status:
            status = {"kind": "Status", "code": failure.status, "message": "the proxy says no"}
            wait = {"Retry-After": failure.retry_after_seconds}
            self._send(failure.status, json.dumps(status).encode(), wait)
        else:
            self.close_connection = True

    def _send(self, status, data, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def _stream(self, watches):
        self.close_connection = True
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        watches.add(self)
        try:
            with contextlib.suppress(urllib3.exceptions.HTTPError):
                for chunk in self.answer.stream():
                    if not self.hanging:
                        self._chunk(chunk)
            if self.expired:
                self._chunk(json.dumps(_EXPIRED).encode() + b"\n")
                self._chunk(b"")
        finally:
            watches.discard(self)
            self.answer.close()

    def _chunk(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
