"""A loopback HTTP server that hands each request to one method, and can be told to fail."""

import http.server
import json
import re
import threading
import urllib.parse
from dataclasses import dataclass, field


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes

    def __post_init__(self):
        parts = urllib.parse.urlsplit(self.target)
        self.path = urllib.parse.unquote(parts.path)
        self.query = dict(urllib.parse.parse_qsl(parts.query))


@dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)


def as_json(value, status=200):
    return Reply(status, json.dumps(value).encode(), {"Content-Type": "application/json"})


def error(status, message):
    return as_json({"error": {"code": status, "message": message}}, status)


class Server:
    """`fault(request)` may return a status to answer with instead, "lost" to act and then answer
    503, or "cut" to act and then hang up halfway through the answer."""

    def __init__(self):
        self.requests = []
        self.fault = lambda request: None
        self.lock = threading.RLock()
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.fake = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def fail(self, method, pattern, *faults):
        """Answers the next matching requests with these faults, one each."""
        remaining = list(faults)
        self.fault = lambda request: (
            remaining.pop(0)
            if remaining and request.method == method and re.search(pattern, request.path)
            else None
        )

    def serve_tls(self, context):
        """From now on."""
        self._http.socket = context.wrap_socket(self._http.socket, server_side=True)
        self.url = self.url.replace("http:", "https:")

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._http.shutdown()
        self._http.server_close()


class _Http(http.server.ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False

    def handle_error(self, request, client_address):
        """Clients hang up on us in the ordinary course of things."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_CONNECT(self):
        """As a proxy, we are ourselves the far end of every tunnel."""
        self.send_response(200)
        self.end_headers()
        self.request = self.server.fake.tls.wrap_socket(self.connection, server_side=True)
        self.setup()
        self.close_connection = False

    def _answer(self):
        fake = self.server.fake
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, body)
        with fake.lock:
            fake.requests.append((request.method, request.path))
            fault = fake.fault(request)
        reply = error(fault, "injected") if isinstance(fault, int) else fake.answer(request)
        if fault == "lost":
            reply = error(503, "injected after acting")
        self.send_response(reply.status)
        length = (
            {} if self.command == "HEAD" and reply.headers else {"Content-Length": len(reply.body)}
        )
        for name, value in (reply.headers | length).items():
            self.send_header(name, value)
        self.end_headers()
        body = b"" if self.command == "HEAD" else reply.body
        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
        self.close_connection |= fault == "cut"

    do_HEAD = do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _answer
