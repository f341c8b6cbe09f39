"""Messages arrive whole and in order, as fast as the sink allows."""

import asyncio

from tests.rigs import Record
from tidegate.broker import Source
from tidegate.clock import running_clock
from tidegate.history import NO_HISTORY

from .support import Worker, bodies, holding, numbered, on_logs, quiet, successor


async def test_messages_arrive_as_they_were_sent_and_in_order(rig):
    sent_at = int(running_clock().wall()) - 60
    records = [Record(body, b"k", [("trace", b"\xff" + body)], sent_at) for body in numbered(300)]
    worker, messages = await holding(rig, records, ordered=True, read_ahead=50, settle=True)

    assert [Record(m.body, m.key, list(m.headers), m.timestamp) for m in messages] == records
    assert messages[7].header("trace") == b"\xff7"
    assert {(message.source, message.history) for message in messages} == {(worker.source, None)}
    assert len({message.id for message in messages}) == 300
    if rig.partitioned:
        assert messages[7].id == f"{worker.source}:0:7"
    await worker.until(lambda: worker.assignment.lease > running_clock().now(), "a lease")
    await worker.stop()
    assert await rig.unsettled(worker.source) == 0


async def test_one_connection_publishes_in_order_and_adds_sources_while_it_reads(rig):
    worker, _ = await holding(rig, [b"first"], settle=True)
    target = await rig.source()
    sent = numbered(100)
    await asyncio.gather(*(worker.broker.publish(target, body, b"k", [("n", body)]) for body in sent))
    assert await rig.unsettled(target) == 100

    added = await rig.subscribe(worker.broker, Source(target, ordered=True))
    messages = await added.received(100)
    assert [(m.body, m.key, m.header("n")) for m in messages] == [(body, b"k", body) for body in sent]
    assert bodies(await worker.drain()) == [b"first"]


async def test_room_bounds_deliveries_until_a_refill(rig):
    source = await rig.source()
    sent = [body.ljust(100) for body in numbered(30)]
    await rig.produce(source, sent)
    worker = await Worker.start(rig, Source(source, ordered=True), capacity=3)
    await worker.received(3)
    await quiet()
    assert worker.bodies == sent[:3]

    worker.capacity, worker.capacity_bytes = 1000, 550
    worker.subscription.refill()
    await worker.received(5)
    await quiet()
    assert worker.bodies in (sent[:5], sent[:6])

    worker.capacity_bytes = 10_000
    worker.subscription.refill()
    assert bodies(await worker.received(30)) == sent


async def test_headers_take_room_too(rig):
    source = await rig.source()
    await rig.produce(source, [Record(b"", None, [("trace", bytes(3000))])] * 10)
    worker = await Worker.start(rig, source, capacity_bytes=8000)
    await worker.received(3)
    await quiet()
    assert [message.size // 1000 for message in worker.messages] == [3, 3, 3]


async def test_a_message_larger_than_the_room_still_arrives(rig):
    _, messages = await holding(rig, [bytes(200_000)], capacity_bytes=10)
    assert bodies(messages) == [bytes(200_000)]


async def test_read_ahead_bounds_what_is_held(rig):
    source = await rig.source()
    await rig.produce(source, numbered(30))
    worker = await Worker.start(rig, Source(source, ordered=True), read_ahead=0)
    await quiet()
    assert worker.messages == []

    worker.subscription.resize(4)
    await worker.received(4)
    await quiet()
    assert worker.bodies == numbered(4)

    worker.subscription.resize(0)
    worker.settle(*worker.messages)
    await quiet()
    assert worker.bodies == numbered(4)

    worker.settles = True
    worker.subscription.resize(10)
    assert bodies(await worker.received(30)) == numbered(30)
    assert worker.revocations == []


async def test_the_backlog_counts_what_waits_on_the_broker(rig):
    source = await rig.source()
    await rig.produce(source, [Record(body, b"k") for body in numbered(10)])
    worker = await Worker.start(rig, Source(source, ordered=True), read_ahead=0)
    await worker.backlog_of(10)

    worker.subscription.resize(100)
    messages = await worker.received(10)
    await worker.backlog_of(0)

    await worker.assignment.delay(messages[0], NO_HISTORY, 64)
    worker.settle(messages[0])
    await worker.open_lane(b"k", messages[7:], messages[1:7])
    await worker.backlog_of(4)


async def test_a_restart_repeats_exactly_what_was_not_settled(rig):
    worker, messages = await holding(rig, numbered(20), ordered=True)
    unsettled = [messages[number] for number in (0, 1, 7, 18)]
    worker.settle(*(message for message in reversed(messages) if message not in unsettled))
    await worker.stop()

    again = await (await successor(worker, ordered=True)).drain()
    assert [(m.id, m.body) for m in again] == [(m.id, m.body) for m in unsettled]
    assert not any(message.history and message.history.attempts for message in again)


@on_logs
async def test_each_group_reads_every_partition_in_key_order(rig):
    source = await rig.source(partitions=3)
    records = [Record(body, b"k%d" % (number % 7)) for number, body in enumerate(numbered(200))]
    await rig.produce(source, records)
    for group in rig.group, rig.new_group():
        worker = await Worker.start(rig, source, group=group, read_ahead=20, settle=True)
        received = [Record(message.body, message.key) for message in await worker.received(200)]
        assert sorted(received, key=lambda each: each.key) == sorted(records, key=lambda each: each.key)


@on_logs
async def test_what_retention_removed_is_counted(rig):
    worker, _ = await holding(rig, [b"handled"], settle=True)
    await worker.stop()
    await rig.produce(worker.source, numbered(5))
    await rig.truncate(worker.source)

    worker = await successor(worker)
    assert await worker.drain() == []
    assert worker.lost == 5
