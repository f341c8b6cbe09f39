"""Connecting, closing, and losing the broker."""

import asyncio

import pytest

from tests.rigs import RecordingSink, eventually, on
from tidegate.broker import Source
from tidegate.clock import running_clock
from tidegate.errors import BrokerError, ConfigError
from tidegate.reasons import Reason

from .support import firsts, holding, numbered, on_servers, quiet

# "Within seconds", with room for a loaded machine.
PROMPTLY = 20


@on("memory", "kafka", "rabbitmq")
async def test_a_bad_url_is_refused_without_being_repeated(rig):
    scheme = rig.url.partition("://")[0]
    with pytest.raises(ConfigError) as raised:
        type(rig.broker())(f"{scheme}://user:hunter2@127.0.0.1:port")
    assert "hunter2" not in str(raised.value)


async def test_a_closed_adapter_can_connect_again(rig):
    assert not rig.broker().connected
    worker, (done, _) = await holding(rig, [b"done", b"open"])
    assert worker.broker.connected
    worker.settle(done)
    await worker.stop()
    assert not worker.broker.connected

    await worker.broker.connect(rig.group)
    sink = await rig.subscribe(worker.broker, worker.source)
    assert (await sink.received(1))[0].body == b"open"


@on("kafka", "rabbitmq")
async def test_connecting_to_a_dead_broker_fails_promptly(rig):
    proxy = await rig.proxy()
    proxy.refuse()
    broker = rig.broker(proxy.url)
    async with asyncio.timeout(PROMPTLY):
        with pytest.raises(BrokerError, match=str(proxy.port)):
            await broker.connect(rig.group)
    assert not broker.connected


@on_servers
async def test_an_outage_is_reported_and_ends_by_itself(rig):
    source, proxy = await rig.source(), await rig.proxy()
    await rig.produce(source, numbered(3))
    broker = rig.broker(proxy.url)
    await broker.connect(rig.group)
    sink = await rig.subscribe(broker, Source(source, ordered=True), RecordingSink())
    await sink.received(3)
    assignment = sink.assignment

    proxy.refuse()
    await quiet()
    lease = assignment.lease
    assert lease < running_clock().now() + 3600
    await sink.until(lambda: Reason.DISCONNECTED in sink.troubles and not broker.connected, "a report")
    assert assignment.lease <= lease

    await rig.produce(source, [b"3"])
    proxy.heal()
    await sink.saw(b"3")
    assert firsts(sink.bodies) == numbered(4)
    await eventually(lambda: broker.connected and not sink.troubles, "the end of the report")
    await sink.until(lambda: sink.assignment and sink.assignment.lease > running_clock().now(), "a lease")


@pytest.mark.soak
@on_servers
async def test_closing_is_prompt_when_the_broker_is_silent(rig):
    source, proxy = await rig.source(), await rig.proxy()
    await rig.produce(source, [b"held"])
    broker = rig.broker(proxy.url)
    await broker.connect(rig.group)
    sink = await rig.subscribe(broker, source)
    sink.settle(*await sink.received(1))

    proxy.black_hole()
    async with asyncio.timeout(PROMPTLY):
        await broker.close()
    assert not broker.connected
