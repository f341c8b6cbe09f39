"""Replays of queues and streams, and passes over many parked messages."""

import asyncio
import math
import time

import pytest

from tests.contract.support import REJECTED, Worker, bodies, holding, numbered, parked, quiet
from tests.contract.test_broadcast import READY, listening
from tests.contract.test_lanes import keyed
from tests.rigs import eventually
from tidegate.broker import Replay, Source
from tidegate.errors import BrokerError, ConfigError
from tidegate.reasons import Reason
from tidegate_rabbitmq import tail

from .support import on_both, on_classic, on_quorum, send_raw


async def stream_of(rig, records):
    stream = await rig.source(arguments={"x-queue-type": "stream"})
    await append(rig, stream, records)
    return stream


async def append(rig, stream, records):
    broker = await rig.connect()
    await asyncio.gather(*(broker.publish(stream, body, None, []) for body in records))


@on_quorum
async def test_a_backlog_queue_keeps_what_came_after_the_replay_began(rig):
    queue = await rig.source()
    source = Source(await rig.source(), replay=Replay("night", queue=queue))
    await rig.produce(queue, numbered(5))
    worker = await Worker.start(rig, source)
    worker.settle(*(await worker.received(5))[:2])
    await rig.produce(queue, [b"late"])
    await worker.stop()

    worker = await Worker.start(rig, source, settle=True)
    await worker.backlog_of(0)
    await worker.stop()
    assert [(each.source, each.body) for each in worker.messages] == [
        (source.name, n) for n in numbered(5)[2:]
    ]
    assert bodies(await (await Worker.start(rig, queue)).drain()) == [b"late"]


@on_classic
async def test_a_stream_is_read_between_two_times(rig):
    async def next_second():
        moment = math.floor(time.time()) + 1
        await asyncio.sleep(moment + 0.02 - time.time())
        return moment

    stream = await stream_of(rig, [b"early"])
    since = await next_second()
    await append(rig, stream, numbered(300))
    until = await next_second()
    await append(rig, stream, [b"late"])
    source = Source(await rig.source(), replay=Replay("times", since=since, until=until, queue=stream))

    broker = await rig.connect()
    assert await broker.count(source) == 300
    assert await broker.count(Source(stream, replay=Replay("all"))) == 302
    assert await broker.count(Source(stream, replay=Replay("offsets", offsets={0: range(290, 999)}))) == 12
    assert await broker.count(Source(stream, replay=Replay("future", since=until + 1000))) == 0
    worker = await Worker.start(rig, source, read_ahead=100, settle=True)
    await worker.backlog_of(0)
    assert worker.bodies == numbered(300)
    assert worker.messages[0].headers == []


@on_classic
async def test_a_stream_replay_resumes_with_what_was_unfinished(rig):
    stream = await stream_of(rig, numbered(100))
    source = Source(stream, replay=Replay("again"))
    worker = await Worker.start(rig, source, read_ahead=50)
    messages = await worker.received(50)
    worker.subscription.resize(0)
    worker.settle(*messages[:7], *messages[8:49])
    await worker.stop()
    await append(rig, stream, [b"late"])

    worker = await Worker.start(rig, source, settle=True)
    await worker.backlog_of(0)
    assert worker.bodies == [b"7", *numbered(100)[49:]]
    assert {message.history for message in worker.messages} == {None}


@on_classic
async def test_what_cannot_be_replayed_or_consumed_is_named(rig):
    source, queue, broker = await rig.source(), await rig.source(), await rig.connect()
    for replay, error, text in [
        (Replay("a"), ConfigError, "Name a backlog queue or a stream"),
        (Replay("b", queue=queue, since=1), ConfigError, "is not a stream"),
        (Replay("c", queue=rig.name()), BrokerError, "There is no queue"),
    ]:
        with pytest.raises(error, match=text):
            await rig.subscribe(broker, Source(source, replay=replay))
    sink = await rig.subscribe(broker, await stream_of(rig, []))
    await sink.until(lambda: "is a stream" in sink.troubles.get(Reason.UNREADABLE, ""), "a report")


async def parking_of(rig, count):
    worker, messages = await holding(rig, numbered(count))
    await asyncio.gather(*(worker.assignment.park(message, REJECTED) for message in messages))
    worker.settle(*messages)
    return worker


@on_classic
async def test_parked_messages_outlast_any_number_of_looks_and_scattered_purges_hold(rig):
    worker = await parking_of(rig, 300)
    for _ in range(25):
        assert bodies(each.message for each in await parked(worker.broker, worker.source)) == numbered(300)
    async with worker.broker.parking(worker.source) as parking:
        await parking.purge([each async for each in parking][1::2])
    assert bodies(each.message for each in await parked(worker.broker, worker.source)) == numbered(300)[::2]


@on_classic
async def test_a_second_pass_waits_for_the_first(rig):
    worker = await parking_of(rig, 100)
    async with worker.broker.parking(worker.source):
        second = asyncio.create_task(parked(await rig.connect(), worker.source))
        await quiet()
    assert len(await second) == 100


@on_both
async def test_an_ordered_replay_resumes_in_key_order(rig):
    queue = await rig.source()
    source = Source(await rig.source(), ordered=True, replay=Replay("night", queue=queue))
    await rig.produce(queue, keyed(b"a", 4))
    worker = await Worker.start(rig, source)
    messages = await worker.received(4)
    await worker.open_lane(b"a", messages[1:], messages[:1])
    await worker.stop()
    await rig.produce(queue, [b"late"])

    worker = await Worker.start(rig, source, settle=True)
    await worker.owning()
    assert bodies(await worker.recall(b"a", 4)) == numbered(4, b"a")
    await worker.backlog_of(0)
    assert worker.bodies == numbered(4, b"a")


@on_classic
async def test_an_ordered_replay_of_a_stream_sets_nothing_aside(rig):
    source = Source(await stream_of(rig, numbered(4)), ordered=True, replay=Replay("night"))
    worker = await Worker.start(rig, source)
    messages = await worker.received(4)
    assert not worker.assignment.set_aside(b"a", messages[1:], messages[:1])


@on_classic
async def test_a_listener_does_not_read_the_markers_of_all_earlier_ones(rig, monkeypatch):
    broker, stream = await rig.connect(), f"tidegate.{rig.group}.kept"
    for key, value in ("old", b"1"), ("erased", b"1"):
        await broker.broadcast(key, value, keep=True)
    await send_raw(rig.url, "", stream, *[tail.encode({"marker": "earlier"})] * 4000)
    async with listening(broker):
        await broker.broadcast("erased", None, keep=True)

    async def counted():
        return await rig.unsettled(stream) > 4000

    await eventually(counted, "the stream's count")
    read, decode = [], tail.decode
    monkeypatch.setattr(tail, "decode", lambda body: read.append(body) or decode(body))
    async with listening(broker) as heard:
        assert heard == [("old", b"1"), READY]
    assert len(read) < 2100
