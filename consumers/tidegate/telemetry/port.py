"""The read-only HTTP port. It has threads of its own, so that it answers while the event loop is blocked."""

import errno
import logging
import socket
import sys
import threading
import time
from contextlib import suppress
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from typing import Any, Self

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector

from tidegate.errors import ConfigError, describe
from tidegate.runtime.engine import Engine
from tidegate.telemetry.health import why_not_alive, why_not_ready
from tidegate.telemetry.metrics import Collector

log = logging.getLogger("tidegate")

_PROBES = {"/healthz": why_not_alive, "/readyz": why_not_ready}
# Closing the port waits this long at most, where shutting its socket does not end the poll.
_POLL = 1.0
_ACCEPT_PAUSE = 0.1
# Each connection has a thread. Scrapers and probes need a handful.
MOST_CONNECTIONS = 64


class Port(ThreadingTCPServer):
    daemon_threads = True
    # On Windows this option would let two workers share the port unawares.
    allow_reuse_address = sys.platform != "win32"
    request_queue_size = MOST_CONNECTIONS

    def __init__(self, engine: Engine, host: str, port: int) -> None:
        self.engine = engine
        self.registry = CollectorRegistry()
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._host = f"[{host}]" if ":" in host else host
        self._connections: set[object] = set()
        try:
            super().__init__((host, port), _Request)
        except (OSError, TypeError) as error:
            why = error.strerror if isinstance(error, OSError) else "not a host name"
            raise ConfigError(f"Cannot serve metrics on {self._host}:{port}: {why}") from None

    def __enter__(self) -> Self:
        collector = Collector(self)
        # The first reading starts the record of calls to dependencies.
        collector.collect()
        self.registry.register(collector)
        ProcessCollector(registry=self.registry)
        threading.Thread(target=self.serve_forever, args=(_POLL,), name="tidegate-http", daemon=True).start()
        log.info("Serving /metrics, /healthz and /readyz on http://%s:%d", self._host, self.server_address[1])
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RD)
        self.shutdown()
        self.server_close()

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return super().get_request()
        except OSError as error:
            # The connection stays in the queue, so the server would spin and take the GIL from the loop.
            if error.errno in (errno.EMFILE, errno.ENFILE):
                time.sleep(_ACCEPT_PAUSE)
            raise

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._connections.add(request)
        return len(self._connections) <= MOST_CONNECTIONS

    def close_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if (error := sys.exception()) is not None and not isinstance(error, OSError):
            log.error("A request to the metrics port failed: %s", describe(error))


class _Request(MetricsHandler):
    server: Port
    timeout = 5
    error_content_type = "text/plain; charset=utf-8"
    error_message_format = "%(code)d %(explain)s\n"

    def do_GET(self) -> None:
        path = self.path.partition("?")[0].rstrip("/")
        if path == "/metrics":
            self.registry = self.server.registry
            super().do_GET()
        elif path in _PROBES:
            problem = _PROBES[path](self.server.engine)
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK, problem or "ok")
        else:
            self._answer(HTTPStatus.NOT_FOUND, "Try /metrics, /healthz or /readyz")

    def version_string(self) -> str:
        return "tidegate"

    def _answer(self, code: HTTPStatus, text: str) -> None:
        body = f"{text}\n".encode()
        self.send_response(code)
        self.send_header("Content-Type", self.error_content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
