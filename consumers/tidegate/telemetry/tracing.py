"""Whether to trace. OpenTelemetry is never imported here unless the program has set up a tracer provider."""

import sys
from collections.abc import Awaitable

from tidegate.broker import Broker
from tidegate.runtime.calling import Middleware
from tidegate.settings import Settings
lazy from tidegate.telemetry.spans import processing, send


def tracing_middleware(broker: Broker, settings: Settings) -> list[Middleware]:
    if not _configured():
        return []
    return [processing(broker, settings.group or "")]


def publish(
    broker: Broker, target: str, body: bytes | None, key: bytes | None, headers: list[tuple[str, bytes]]
) -> Awaitable[None]:
    """`broker.publish`, in a send span whose context goes with the message."""
    if not _configured():
        return broker.publish(target, body, key, headers)
    return send(broker, target, body, key, headers)


def _configured() -> bool:
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider
    )
