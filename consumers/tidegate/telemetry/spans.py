"""Spans by OpenTelemetry's messaging conventions. They hold no payload, key, header or exception text."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import lru_cache
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode

from tidegate.broker import Broker
from tidegate.context import Context
from tidegate.dependencies.dependency import RUNNER
from tidegate.message import Message
from tidegate.outcomes import Defer, Overloaded, Park, Refused, verdict
from tidegate.reasons import Reason
from tidegate.runtime.calling import Middleware
from tidegate.runtime.worker import Worker

# The SDK's default limit. It keeps the last ones, so reading the rest of a batch's headers would be wasted.
_MOST_LINKS = 128
# W3C Baggage's limit, the longest of the standard formats.
_LONGEST_HEADER = 8192
_ASKED_FOR = (
    (Park, Reason.REJECTED),
    (Defer, Reason.REQUESTED),
    (Refused, Reason.REFUSED),
    (Overloaded, Reason.OVERLOADED),
)


def processing(broker: Broker, group: str) -> Middleware:
    system = _system(broker)

    async def process(ctx: Context, call_next: Callable[[], Awaitable[Any]]) -> Any:
        messages, source = ctx.messages, ctx.message.source
        attributes = _attributes(system, "process", source) | {
            "messaging.consumer.group.name": group,
            "tidegate.handler": ctx.handler,
            "tidegate.attempt": ctx.attempt,
            "tidegate.level": ctx.level.name.lower(),
            "tidegate.replay": ctx.is_replay,
        }
        origins = [(message, _extract(message.headers)) for message in messages[:_MOST_LINKS]]
        links = [link for message, origin in origins for link in _links(origin, _identity(system, message))]
        if ctx._job.route.settings.batch_size is None:
            parent = origins[0][1]
            attributes |= _identity(system, ctx.message)
        else:
            parent = context.Context()
            attributes["messaging.batch.message_count"] = len(messages)
        token = context.attach(parent)
        try:
            with _Current(f"process {source}", SpanKind.CONSUMER, attributes, links):
                return await call_next()
        finally:
            context.detach(token)

    return process


async def send(
    broker: Broker, target: str, body: bytes | None, key: bytes | None, headers: list[tuple[str, bytes]]
) -> None:
    # A context that the caller put in the headers, as an outbox does, is the message's own and stays.
    links = _links(_extract(headers), {})
    kind = SpanKind.CLIENT if links else SpanKind.PRODUCER
    with _Current(f"send {target}", kind, _attributes(_system(broker), "send", target), links):
        carrier: dict[str, str] = {}
        if not links:
            propagate.inject(carrier)
        kept = [header for header in headers if header[0].lower() not in carrier]
        await broker.publish(
            target, body, key, kept + [(name, text.encode()) for name, text in carrier.items()]
        )


@lru_cache(maxsize=1)
def _tracer(provider: trace.TracerProvider) -> trace.Tracer:
    return provider.get_tracer("tidegate")


class _Current:
    """A span that is current for a block. `contextmanager` would fail on an error that is frozen."""

    def __init__(self, name: str, kind: SpanKind, attributes: dict[str, Any], links: list[Link]) -> None:
        tracer = _tracer(trace.get_tracer_provider())
        self._span = tracer.start_span(name, kind=kind, attributes=attributes, links=links)
        self._kind = kind

    def __enter__(self) -> None:
        self._token = context.attach(trace.set_span_in_context(self._span))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        context.detach(self._token)
        if error is not None:
            _note(self._span, self._kind, error)
        self._span.end()


def _note(span: Span, kind: SpanKind, error: BaseException) -> None:
    error = verdict(error)
    # A client may turn its cancellation into an error of its own, and a thread is never cancelled.
    ends_run = kind is SpanKind.CONSUMER or isinstance(error, asyncio.CancelledError)
    if ends_run and isinstance(worker := RUNNER.get(), Worker):
        if worker.revoked:
            return
        if worker.timed_out and not isinstance(error, (Park, Defer, Overloaded)):
            error = TimeoutError()
    usual = Reason.TIMEOUT if isinstance(error, TimeoutError) else Reason.ERROR
    reason = next((reason for kind, reason in _ASKED_FOR if isinstance(error, kind)), usual)
    span.set_attribute("tidegate.reason", reason.value)
    if reason is not Reason.REQUESTED:
        span.set_attribute("error.type", type(error).__qualname__)
        span.set_status(StatusCode.ERROR)


def _system(broker: Broker) -> str:
    """The adapter's name, also when the user has subclassed it."""
    return next(kind for kind in type(broker).__mro__ if Broker in kind.__bases__).__name__.lower()


def _attributes(system: str, operation: str, destination: str) -> dict[str, Any]:
    return {
        "messaging.system": system,
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": destination,
    }


def _identity(system: str, message: Message) -> dict[str, Any]:
    if (name := message.id) is None:
        return {}
    found: dict[str, Any] = {"messaging.message.id": name.encode(errors="backslashreplace").decode()}
    if system == "kafka":
        partition, _, offset = name.partition(":")[2].partition(":")
        if offset.isdecimal():
            found |= {"messaging.destination.partition.id": partition, "messaging.kafka.offset": int(offset)}
    return found


def _links(origin: context.Context, attributes: dict[str, Any]) -> list[Link]:
    created = trace.get_current_span(origin).get_span_context()
    return [Link(created, attributes)] if created.is_valid else []


def _extract(headers: Iterable[tuple[object, object]]) -> context.Context:
    """Only the headers that the propagators name are read, and only if they are short, printable ASCII."""
    wanted = {name.lower() for name in propagate.get_global_textmap().fields}
    carrier = {}
    for name, value in headers:
        if isinstance(name, str) and name.lower() in wanted and isinstance(value, (str, bytes)):
            text = (value if isinstance(value, str) else value.decode(errors="replace")).strip()
            if len(text) <= _LONGEST_HEADER and text.isascii() and text.isprintable():
                carrier[name.lower()] = text
    return propagate.extract(carrier, context.Context())
