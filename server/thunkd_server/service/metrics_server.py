"""The HTTP server for /metrics, /readyz and /livez."""

import socket
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import ThreadingHTTPServer

from prometheus_client import MetricsHandler

from thunkd.errors import InvalidArgumentError, UnavailableError
from thunkd_server.service import metrics


def start_metrics_server(address: str, is_ready: Callable[[], bool]) -> str:
    """Serves until the process exits. Returns `address` with the bound port."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 0xFFFF:
        raise InvalidArgumentError(f"--metrics-listen must be HOST:PORT, not {address!r}")

    class Handler(MetricsHandler):
        registry = metrics.REGISTRY
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                super().do_GET()
            elif path in ("/readyz", "/livez"):
                ready = path == "/livez" or is_ready()
                self.send_response(HTTPStatus.OK if ready else HTTPStatus.SERVICE_UNAVAILABLE)
                self.send_header("Content-Type", "text/plain")
                self.end_headers()
                self.wfile.write(b"ok\n" if ready else b"not ready\n")
            else:
                self.send_error(HTTPStatus.NOT_FOUND)

    class HttpServer(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET

        def handle_error(self, *_: object) -> None:
            """Suppresses the traceback for a probe that disconnects early."""

    try:
        server = HttpServer((host.strip("[]"), int(port)), Handler)
    except OSError as error:
        raise UnavailableError(f"cannot listen on {address}: {error.strerror}") from error
    threading.Thread(target=server.serve_forever, args=(3600,), name="monitoring", daemon=True).start()
    return f"{host}:{server.server_port}"
