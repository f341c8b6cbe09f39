"""OpenTelemetry spans."""

from tidegate.broker import Broker
from tidegate.runtime.calling import Middleware
from tidegate.settings import Settings


def tracing_middleware(broker: Broker, settings: Settings) -> list[Middleware]:
    return []


def trace_headers(headers: list[tuple[str, bytes]]) -> list[tuple[str, bytes]]:
    return headers
