"""An event loop that stands still for longer than the heartbeat."""

import asyncio
import time

import pytest

from tests.rigs import eventually
from tidegate import App
from tidegate_rabbitmq import channel
from tidegate_rabbitmq.link import Link
from tidegate_rabbitmq.options import check_options

from .support import on_both, on_classic


@on_classic
async def test_the_heartbeat_follows_the_stalls_and_the_lease_does_not(rig, monkeypatch, caplog):
    connector = (await rig.connect())._connector
    for stall, heartbeat in (39.5, 40), (1000, 300), (0, 10):
        monkeypatch.setattr(connector._stalls, "dropped", lambda stall=stall: stall)
        connector.link.abort("a test")
        link = await connector.ready()
        assert link._consuming.params.heartbeat == heartbeat
        assert link.lease < time.monotonic() + 10
    assert caplog.text.count("plain `def`") == 2


@on_classic
async def test_a_request_outlasts_a_stall(rig, monkeypatch):
    link = (await rig.connect())._connector.link
    monkeypatch.setattr(channel, "_REQUEST_TIMEOUT", 1)
    asyncio.get_running_loop().call_soon(time.sleep, 1.1)
    async with link.channel() as fresh:
        await fresh.call(fresh.pika.basic_qos)


@on_classic
async def test_a_ping_outlasts_a_stall(rig, monkeypatch):
    link = await Link(check_options(rig.url, None, 1, None, None, None).asking_for(60)).open(rig.group)
    call, lease = channel.Channel.call, link.lease

    async def stall_first(*arguments):
        monkeypatch.undo()
        time.sleep(1.1)  # noqa: ASYNC251
        await call(*arguments)

    monkeypatch.setattr(channel.Channel, "call", stall_first)
    try:
        await eventually(lambda: link.lease > lease or link.lost.done(), "the end of a ping")
        assert not link.lost.done()
    finally:
        await link.close()


@on_both
@pytest.mark.soak
@pytest.mark.parametrize("order_by", [None, "key"])
async def test_a_message_that_blocks_the_loop_is_finished_and_nothing_is_parked(rig, order_by):
    source, runs = await rig.source(), []
    app = App(rig.broker(f"{rig.url}?heartbeat=1"), group=rig.group)

    @app.handler(source, order_by=order_by)
    async def handle(body: bytes):
        if body == b"slow":
            time.sleep(4)  # noqa: ASYNC251
        await asyncio.sleep(0.1)
        runs.append(body)

    await rig.produce(source, [b"before", b"slow", b"after"])
    async with app.running():
        await eventually(lambda: len(set(runs)) == 3, "every message", 40)
        assert not app.engine.intakes[source].tally.counts
    assert await rig.unsettled(source) == 0
