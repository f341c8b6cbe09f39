"""RabbitMQ says "no messages, no consumers" for a quorum queue that is slow to answer or has no leader."""

import asyncio

import pytest

from tests.contract.support import (
    FAILED,
    REJECTED,
    Worker,
    bodies,
    holding,
    numbered,
    parked,
    successor,
)
from tests.contract.test_lanes import keyed
from tidegate.broker import Replay, Source
from tidegate_rabbitmq.link import Depth, Link

from .support import erlang, on_quorum, process, side, worker_at
from .test_handover import hold_and_die

pytestmark = pytest.mark.rabbitmq


@pytest.fixture
def stalls(server, monkeypatch):
    """For each queue, during how many of the next requests for its depth it is stalled."""
    left, answers, ask, turn = {}, [], Link.depth, asyncio.Lock()

    async def depth(link, queue):
        async with turn:
            if not left.get(queue):
                return await ask(link, queue)
            try:
                await erlang(server, f"catch sys:suspend({process(queue)})")
                answers.append(answer := await ask(link, queue))
                left[queue] -= 1
                return answer
            finally:
                await erlang(server, f"catch sys:resume({process(queue)})")

    monkeypatch.setattr(Link, "depth", depth)
    yield left
    assert set(answers) == {Depth(0, 0)}, "the broker no longer says two zeros for a stalled queue"


async def test_the_front_queue_still_comes_first(own, stalls):
    source = Source(await own.source(), ordered=True)
    await own.produce(source.name, numbered(3))
    for _ in range(2):
        worker = await worker_at(own, own.url, source, delivery_limit=2)
        await worker.received(3)
        await worker.stop()
    stalls[side(own, source.name, "front")] = 2
    assert bodies(await (await successor(worker, ordered=True)).drain()) == numbered(3)


async def test_returned_messages_are_still_sorted(own, stalls):
    worker, _ = await holding(own, numbered(10), ordered=True)
    await worker.stop()
    await hold_and_die(own, worker.source, 4)
    stalls[worker.source] = 6
    assert bodies(await (await successor(worker, ordered=True)).drain()) == numbered(10)


async def test_a_lane_stays_open(own, stalls):
    worker, messages = await holding(own, keyed(b"a", 5), ordered=True)
    await worker.open_lane(b"a", messages)
    lane = side(own, worker.source, "lane-0")
    await worker.until(lambda: own.unsettled(lane), "the copies")
    stalls[lane] = 3
    await worker.until(lambda: not stalls[lane] or not worker.assignment.lanes, "three looks")
    assert worker.assignment.lanes == {b"a": 5}
    await worker.stop()

    stalls[lane] = 4
    worker = await successor(worker, ordered=True)
    assert (await worker.owning()).lanes == {b"a": 5}
    assert bodies(await worker.drain()) == numbered(5, b"a")


async def test_a_replay_keeps_its_range_and_does_not_end_early(own, stalls):
    queue = await own.source()
    source = Source(await own.source(), replay=Replay("night", queue=queue))
    await own.produce(queue, numbered(2))
    broker = await own.connect()
    stalls[queue] = 2
    assert await broker.count(source) == 2

    worker = await Worker.start(own, source, read_ahead=0)
    await worker.owning()
    stalls[queue] = 2
    assert await worker.subscription.backlog() == 2
    worker.subscription.resize(10)
    messages = await worker.received(2)
    await worker.assignment.delay(messages[0], FAILED, 64)
    worker.settle(*messages)
    stalls[side(own, source.name, "replay.night.delay-64s")] = 2
    assert await worker.subscription.backlog() == 1


async def test_parked_messages_are_still_listed(own, stalls):
    worker, (message,) = await holding(own, [b"rejected"])
    await worker.assignment.park(message, REJECTED)
    stalls[side(own, worker.source, "parked")] = 1
    assert len(await parked(worker.broker, worker.source)) == 1


@on_quorum
async def test_an_empty_source_with_a_single_active_consumer_is_taken_over(rig):
    source = await rig.source(arguments={"x-single-active-consumer": True})
    worker = await Worker.start(rig, Source(source, ordered=True))
    await worker.owning()
    await rig.produce(source, numbered(50))
    assert [(each.body, each.history) for each in await worker.received(50)] == [
        (n, None) for n in numbered(50)
    ]
