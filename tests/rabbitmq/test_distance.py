"""A broker in another zone or region, where round trips made one after another add up."""

import contextlib

from tests.contract.support import REJECTED, holding, numbered, parked, successor
from tests.rigs import Record, eventually
from tidegate.broker import Replay, Source
from tidegate_rabbitmq import assignment, parking, tail
from tidegate_rabbitmq.link import Link
from tidegate_rabbitmq.options import check_options
from tidegate_rabbitmq.state import State

from .support import on_classic, send_raw, side, worker_at

DELAY = 0.02


async def trips(proxy, step):
    """What the step returns, and how many round trips it took."""
    proxy.delay, before = DELAY, proxy.trips
    try:
        return await step, proxy.trips - before
    finally:
        proxy.delay = 0


@on_classic
async def test_the_queues_of_a_backlog_are_asked_together(rig):
    source, proxy = await rig.source(), await rig.proxy()
    await rig.produce(source, numbered(5))
    worker = await worker_at(rig, proxy.url, source, read_ahead=0)
    await worker.owning()
    backlog, count = await trips(proxy, worker.subscription.backlog())
    assert backlog == 5
    assert count <= 4


@on_classic
async def test_a_purge_waits_for_all_of_its_channels_together(rig, monkeypatch):
    monkeypatch.setattr(parking, "_FIRST_CHANNEL", 1)
    monkeypatch.setattr(parking, "_PER_CHANNEL", 1)
    worker, messages = await holding(rig, numbered(12))
    for message in messages:
        await worker.assignment.park(message, REJECTED)
    proxy = await rig.proxy()
    operator = rig.broker(proxy.url)
    await operator.connect(rig.group)
    async with contextlib.AsyncExitStack() as stack:
        found = await stack.enter_async_context(operator.parking(worker.source))
        _, purging = await trips(proxy, found.purge([each async for each in found]))
        _, closing = await trips(proxy, stack.aclose())
    assert purging + closing < 12
    assert await parked(operator, worker.source) == []


@on_classic
async def test_lanes_are_taken_over_together(rig):
    keys = numbered(16)
    worker, messages = await holding(rig, [Record(key, key) for key in keys], ordered=True)
    for message in messages:
        await worker.open_lane(message.key, [message])
    await worker.stop()

    async def take_over():
        heir = await worker_at(rig, proxy.url, Source(worker.source, ordered=True))
        await heir.owning()
        return heir

    proxy = await rig.proxy()
    heir, count = await trips(proxy, take_over())
    assert dict(heir.assignment.lanes) == dict.fromkeys(keys, 1)
    assert count < 120


@on_classic
async def test_a_replay_proves_its_queues_empty_together(rig):
    source = Source(await rig.source(), replay=Replay("night", queue=await rig.source()))
    proxy = await rig.proxy()
    worker = await worker_at(rig, proxy.url, source)
    await worker.owning()
    backlog, count = await trips(proxy, worker.subscription.backlog())
    assert backlog == 0
    assert count < 40


@on_classic
async def test_a_long_state_stream_takes_few_round_trips(rig, monkeypatch):
    source, proxy = await rig.source(), await rig.proxy()
    await (await worker_at(rig, rig.url, source)).stop()
    stream = side(rig, source, "state")
    await send_raw(rig.url, "", stream, *[tail.encode({"marker": "old"})] * 8000)
    link = await Link(check_options(proxy.url, None, None, None, None, None)).open(rig.group)
    # It must come without acks, which a slow broker's later records would seem to answer.
    monkeypatch.setattr("tidegate_rabbitmq.channel.Channel.ack", lambda *_: None)
    try:
        _, count = await trips(proxy, State(link, stream).load())
    finally:
        await link.close()
    assert count < 16


@on_classic
async def test_a_stop_while_excuses_are_being_claimed_stores_them_again(rig):
    first, _ = await holding(rig, numbered(5))
    await first.stop()
    proxy = await rig.proxy()
    second = await worker_at(rig, proxy.url, first.source, read_ahead=0)
    await second.owning()
    excuses = second.assignment._epoch.state.values
    proxy.delay = 0.1
    second.subscription.resize(10)
    await eventually(lambda: len(excuses) < 5)
    await second.stop()
    assert [each.history for each in await (await successor(first)).received(5)] == [None] * 5


@on_classic
async def test_an_ordered_feed_stops_though_its_last_acks_are_still_on_their_way(rig, monkeypatch):
    source, proxy = await rig.source(), await rig.proxy()
    await rig.produce(source, numbered(30))
    worker = await worker_at(rig, proxy.url, Source(source, ordered=True), read_ahead=10)
    held = await worker.received(10)
    feed = worker.assignment.intake.source
    # A stop waits twice this: time for a busy broker to fill the window, but less than a round trip.
    monkeypatch.setattr("tidegate_rabbitmq.consumer.FILL_TIME", 0.3)
    proxy.delay = 0.5
    worker.settle(*held)
    await eventually(lambda: not feed.consumer.full)
    await feed.stop()
    assert not feed.consumer.prefetch


@on_classic
async def test_a_stop_waits_longer_for_copies_to_a_distant_lane(rig, monkeypatch):
    monkeypatch.setattr(assignment, "_STEP_TIMEOUT", 0.3)
    source, proxy = await rig.source(), await rig.proxy()
    await rig.produce(source, [Record(b"", key) for key in numbered(2)])
    proxy.delay = 0.05
    worker = await worker_at(rig, proxy.url, source)
    for message in await worker.received(2):
        await worker.open_lane(message.key, [message])
    await worker.stop()
    assert await rig.unsettled(source) == 0
