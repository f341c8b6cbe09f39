"""Takeovers that are large or slow, or that fail."""

import asyncio
import time

import pytest

from tests.contract.support import Worker, bodies, firsts, holding, numbered, successor
from tests.rigs import Record
from tidegate.broker import Replay, Source
from tidegate.errors import BrokerError
from tidegate.reasons import Reason
from tidegate_rabbitmq import assignment
from tidegate_rabbitmq.lanes import Lanes
from tidegate_rabbitmq.wire import Wire

from .support import on_quorum, side, worker_at

pytestmark = on_quorum


async def test_a_get_that_closes_its_connection_stops_only_its_own_source(rig, monkeypatch):
    healthy, _ = await holding(rig, [b"held"])
    source, get = await rig.source(), Wire.get
    # A get from a stream closes the connection, like one from a quorum queue that has no leader.
    swaps = {side(rig, source, "front"): side(rig, source, "state")}
    monkeypatch.setattr(Wire, "get", lambda wire, number, queue: get(wire, number, swaps.get(queue, queue)))
    sick = await rig.subscribe(healthy.broker, Source(source, ordered=True), Worker())
    await healthy.until(lambda: sick.troubles, "a report")
    assert list(sick.troubles) == [Reason.UNREADABLE]
    swaps.clear()
    await healthy.until(lambda: sick.assignments, "the recovery")
    assert not healthy.revocations


async def test_gets_share_one_connection_which_closes_when_idle(rig):
    queues = [await rig.source() for _ in range(3)]
    link = (await rig.connect())._connector.link
    await asyncio.gather(*map(link.sure_depth, queues))
    assert len(link._wires) == 3
    await Worker().until(lambda: len(link._wires) == 2, "the close")
    assert not link.lost.done()


@pytest.mark.parametrize("held", [2, 4])
async def test_a_new_owner_waits_for_lane_messages_that_a_lost_consumer_holds(rig, held):
    """A quorum queue keeps a cancelled consumer's messages while its node is down."""
    records = [Record(body, b"key") for body in numbered(6)]
    first, messages = await holding(rig, records[:4], ordered=True)
    await first.open_lane(b"key", messages)
    await first.stop()
    await rig.produce(first.source, records[4:])

    async with rig.connection.channel() as channel:
        await channel.set_qos(held)
        lane, taken = await channel.get_queue(side(rig, first.source, "lane-0")), asyncio.Queue()
        tag = await lane.consume(taken.put)
        await first.until(lambda: taken.qsize() == held, "the lane's messages")
        await lane.cancel(tag)
        second = await successor(first, ordered=True)
        await second.until(lambda: second.troubles or second.assignments, "a report")
        assert "has another consumer" in second.troubles[Reason.UNREADABLE]
    assert bodies(await second.drain()) == numbered(6)


async def test_an_owner_leaves_a_dead_node_both_a_cancelled_and_a_live_consumer(rig):
    """The first makes the next owner wait for that node, and the second ends the wait when it is back."""
    worker, _ = await holding(rig, [b"held"], ordered=True)
    link, front = worker.broker._connector.link, side(rig, worker.source, "front")
    await rig.produce(worker.source, numbered(5000))
    await worker.received(1000)
    worker.subscription.resize(0)
    await worker.until(lambda: worker.assignment.intake.source.consumer.prefetch == 1, "the anchor")
    assert await link.depth(front) == (0, 2)


async def test_the_front_message_that_a_dying_owners_tether_took_still_comes_first(rig):
    first, _ = await holding(rig, numbered(3), ordered=True)
    await first.stop()
    # With this limit, the second owner moves them all to the front queue.
    proxy = await rig.proxy()
    dying = await worker_at(rig, proxy.url, Source(first.source, ordered=True), delivery_limit=2)
    await dying.received(3)
    link, front = dying.broker._connector.link, dying.assignment.intake.front

    async def front_has(ready, consumers):
        return await link.depth(front.queue) == (ready, consumers)

    await dying.until(lambda: front_has(0, front.consumer.count() + 2), "the tether")
    await dying.assignment._epoch.state.tail.catch_up()
    # The broker closes a lost connection's channels in any order. This is the one that does harm.
    front.channel.close()
    await dying.until(lambda: front_has(2, 2), "the tether to take a message")
    proxy.refuse()

    assert firsts(bodies(await (await successor(dying, ordered=True)).drain())) == numbered(3)


@pytest.fixture
def failures(monkeypatch):
    """Every takeover fails after it has taken the source. Lists when, and how many messages it held."""
    seen = []

    async def fail(lanes):
        seen.append((time.monotonic(), len(lanes._intake.source.unacked)))
        raise BrokerError("A lane cannot be read")

    monkeypatch.setattr(Lanes, "take_over", fail)
    return seen


async def test_a_takeover_that_keeps_failing_takes_no_more_and_backs_off(rig, failures):
    source = Source(await rig.source(), ordered=True)
    await rig.produce(source.name, numbered(500))
    worker = await Worker.start(rig, source)
    await worker.until(lambda: len(failures) == 6, "six takeovers")
    times, held = zip(*failures, strict=True)
    assert len(set(held)) == 1
    assert times[5] - times[4] >= 1.6


async def test_a_large_takeover_leaves_few_consumers(rig):
    source = Source(await rig.source(), ordered=True)
    await rig.produce(source.name, numbered(5000))
    worker = await Worker.start(rig, source, read_ahead=20_000)
    await worker.received(5000)
    await worker.stop()
    worker = await successor(worker, ordered=True, read_ahead=20_000)
    assert bodies(await worker.received(5000)) == numbered(5000)
    assert worker.assignment.intake.source.consumer.count() <= 20


@pytest.mark.parametrize("ending", ["stop", "crash"])
async def test_a_replay_that_ends_during_its_takeover_keeps_its_range(rig, monkeypatch, ending):
    queue = await rig.source()
    source = Source(await rig.source(), ordered=True, replay=Replay("night", queue=queue))
    await rig.produce(queue, numbered(3))
    take, taken = assignment.take_returned, asyncio.Event()

    async def stall(*arguments):
        await take(*arguments)
        taken.set()
        await asyncio.Event().wait()

    worker = await Worker.start(rig, source, read_ahead=0, crashable=True)
    await worker.owning()
    await rig.produce(queue, [b"too late"])
    with monkeypatch.context() as patch:
        patch.setattr(assignment, "take_returned", stall)
        worker.subscription.resize(10)
        await taken.wait()
    if ending == "crash":
        # Checkpoints are saved on the second.
        await asyncio.sleep(1.6)
    await getattr(worker, ending)()

    worker = await Worker.start(rig, source, read_ahead=0)
    await worker.owning()
    assert await worker.subscription.backlog() == 3
