"""Spans, with the real SDK."""

import asyncio
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from tenacity import wait_fixed

from tests.rigs.waiting import eventually
from tests.telemetry.support import forever
from tidegate import App, Defer, Park, Retry

virtual = pytest.mark.looptime(noop_cycles=0)
TRACEPARENT = b"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.fixture
def spans(monkeypatch):
    """Finished spans by the start of their name. A provider cannot be unset, so the global is patched."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return lambda start="": [one for one in exporter.get_finished_spans() if one.name.startswith(start)]


async def test_context_is_carried_through_delay_parking_and_redrive(rig, spans):
    source = await rig.source()
    app = App(rig.broker(), group=rig.group)
    errors, plans = [Park("SECRET"), ValueError("SECRET")], []

    @app.handler(source, retry=Retry(wait=wait_fixed(1)), order_by=None)
    async def handle(body: bytes):
        plans.append(baggage.get_baggage("plan"))
        if errors:
            raise errors.pop()

    async def redriven():
        async with app.engine.broker.parking(source) as parking:
            parked = [one async for one in parking]
            await parking.redrive(parked)
        return parked

    async with app.running():
        token = context.attach(baggage.set_baggage("plan", "gold"))
        await app.publish(source, b"SECRET", key="SECRET", headers={"h": "SECRET"})
        context.detach(token)
        await eventually(lambda: len(spans("process")) == 2)
        await eventually(redriven)
        await eventually(lambda: len(spans("process")) == 3)

    (send,) = spans("send")
    assert (send.name, send.kind) == (f"send {source}", SpanKind.PRODUCER)
    assert plans == ["gold"] * 3
    for span in spans("process"):
        assert (span.name, span.kind) == (f"process {source}", SpanKind.CONSUMER)
        assert span.parent.span_id == span.links[0].context.span_id == send.context.span_id
        assert span.attributes["messaging.system"] == {"quorum": "rabbitmq"}.get(rig.kind, rig.kind)
        assert span.attributes["messaging.consumer.group.name"] == rig.group
        assert span.attributes.get("messaging.kafka.offset") == (0 if rig.kind == "kafka" else None)
    assert [
        (one.attributes["tidegate.attempt"], one.attributes.get("error.type")) for one in spans("process")
    ] == [
        (1, "ValueError"),
        (2, "Park"),
        (1, None),
    ]
    assert not any("SECRET" in span.to_json() for span in spans())


@virtual
async def test_a_batch_links_to_each_message(app, spans):
    @app.handler("s", batch_size=3, batch_wait=1)
    async def handle(bodies: list[bytes]): ...

    async with app.running():
        for _ in range(3):
            await app.publish("s", b"")
        (span,) = await eventually(lambda: spans("process"))
    assert span.parent is None
    assert span.attributes["messaging.batch.message_count"] == 3
    assert [link.context.span_id for link in span.links] == [one.context.span_id for one in spans("send")]


async def test_a_plain_handlers_spans_are_children(app, spans):
    @app.handler("s")
    def handle(body: bytes):
        trace.get_tracer("user").start_span("query").end()

    async with app.running():
        await app.publish("s", b"")
        (span,) = await eventually(lambda: spans("process"))
    assert spans("query")[0].parent.span_id == span.context.span_id


@virtual
async def test_a_timeout_is_an_error_and_a_deferral_or_a_shutdown_is_not(app, memory, spans):
    app.handler("slow", timeout=1, name="slow")(forever)
    app.handler("endless", name="endless")(forever)

    @app.handler("later")
    async def later(body: bytes):
        raise Defer(60)

    for source in "slow", "endless", "later":
        memory.append(source, b"")
    async with app.running():
        await asyncio.sleep(1.5)
    assert {one.name: (one.status.status_code, one.attributes.get("tidegate.reason")) for one in spans()} == {
        "process slow": (StatusCode.ERROR, "timeout"),
        "process later": (StatusCode.UNSET, "requested"),
        "process endless": (StatusCode.UNSET, None),
    }


@virtual
@pytest.mark.parametrize(
    ("header", "linked"),
    [
        (("Traceparent", b" " + TRACEPARENT + b"\r\n"), True),
        (("traceparent", None), False),
        (("traceparent", b"\xff" + TRACEPARENT), False),
        (("traceparent", b"00-" * 100_000), False),
    ],
)
async def test_odd_headers_do_not_stop_a_message(app, memory, spans, header, linked):
    @app.handler("s")
    async def handle(body: bytes): ...

    memory.append("s", b"", headers=[header])
    with trace.get_tracer("user").start_as_current_span("start-up"):
        async with app.running():
            (span,) = await eventually(lambda: spans("process"))
    assert (span.parent is not None, span.status.is_ok) == (linked, True)


async def test_a_context_given_by_the_caller_stays(app, memory, spans):
    await app.publish("s", b"", headers={"traceparent": TRACEPARENT})
    (send,) = spans()
    assert list(memory.published("s")[0].headers) == [("traceparent", TRACEPARENT)]
    assert (send.kind, send.links[0].context.span_id) == (SpanKind.CLIENT, 0xB7AD6B7169203331)


@pytest.mark.parametrize("setup", ["sys.modules['opentelemetry'] = None", "import opentelemetry.trace"])
def test_nothing_is_added_without_the_package_or_without_a_provider(setup):
    program = f"""
import asyncio, sys
{setup}
from tidegate import App, Message
app = App("memory://", group="g")
@app.handler("s")
async def handle(message: Message):
    print(list(message.headers), "tidegate.telemetry.spans" in sys.modules)
    app.stop()
asyncio.run(app.publish("s", b""))
asyncio.run(app.run())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.returncode) == ("[] False\n", 0), done.stderr


@virtual
@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (ExceptionGroup("", [Defer(60), Defer(60)]), "requested"),
        (ExceptionGroup("", [OSError(), Park()]), "rejected"),
        (None, "timeout"),
    ],
)
async def test_a_span_agrees_with_what_became_of_the_message(app, memory, spans, error, reason):
    @app.handler("s", timeout=1)
    async def handle(body: bytes):
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0 if error else 60)
        raise error or OSError("the connection was closed")

    memory.append("s", b"")
    async with app.running():
        await asyncio.sleep(1.5)
        assert [why for _, why in app.engine.intakes["s"].tally.counts] == [reason]
    assert [one.attributes["tidegate.reason"] for one in spans()] == [reason]


@virtual
async def test_a_frozen_error_reaches_the_retry_policy_unchanged(app, memory, spans):
    @dataclass(frozen=True)
    class Declined(Exception):
        code: int

    seen = []

    @app.handler("s", retry=Retry(retry=lambda state: seen.append(state.outcome.exception())))
    async def handle(body: bytes):
        raise Declined(51)

    memory.append("s", b"")
    async with app.running():
        await eventually(lambda: seen)
    assert seen == [Declined(51)]
