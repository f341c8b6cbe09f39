"""RabbitMQ says "no messages, no consumers" for a quorum queue that is slow to answer or has no leader."""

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

from .support import on_quorum, side, worker_at
from .test_handover import hold_and_die


@pytest.fixture
def zeros(monkeypatch):
    """For each queue, how many of the broker's next answers are replaced with two zeros."""
    left, real = {}, Link.depth

    async def depth(link, queue):
        found = await real(link, queue)
        if found and left.get(queue):
            left[queue] -= 1
            return Depth(0, 0)
        return found

    monkeypatch.setattr(Link, "depth", depth)
    return left


@on_quorum
async def test_the_front_queue_still_comes_first(rig, zeros):
    source = Source(await rig.source(), ordered=True)
    await rig.produce(source.name, numbered(3))
    for _ in range(2):
        worker = await worker_at(rig, rig.url, source, delivery_limit=2)
        await worker.received(3)
        await worker.stop()
    zeros[side(rig, source.name, "front")] = 2
    assert bodies(await (await successor(worker, ordered=True)).drain()) == numbered(3)


@on_quorum
async def test_returned_messages_are_still_sorted(rig, zeros):
    worker, _ = await holding(rig, numbered(10), ordered=True)
    await worker.stop()
    await hold_and_die(rig, worker.source, 4)
    zeros[worker.source] = 6
    assert bodies(await (await successor(worker, ordered=True)).drain()) == numbered(10)


@on_quorum
async def test_a_lane_stays_open(rig, zeros):
    worker, messages = await holding(rig, keyed(b"a", 5), ordered=True)
    await worker.open_lane(b"a", messages)
    lane = side(rig, worker.source, "lane-0")
    await worker.until(lambda: rig.unsettled(lane), "the copies")
    zeros[lane] = 3
    await worker.until(lambda: not zeros[lane] or not worker.assignment.lanes, "three looks")
    assert worker.assignment.lanes == {b"a": 5}
    await worker.stop()

    zeros[lane] = 4
    worker = await successor(worker, ordered=True)
    assert (await worker.owning()).lanes == {b"a": 5}
    assert bodies(await worker.drain()) == numbered(5, b"a")


@on_quorum
async def test_a_replay_keeps_its_range_and_does_not_end_early(rig, zeros):
    queue = await rig.source()
    source = Source(await rig.source(), replay=Replay("night", queue=queue))
    await rig.produce(queue, numbered(2))
    broker = await rig.connect()
    zeros[queue] = 2
    assert await broker.count(source) == 2

    worker = await Worker.start(rig, source, read_ahead=0)
    await worker.owning()
    zeros[queue] = 2
    assert await worker.subscription.backlog() == 2
    worker.subscription.resize(10)
    messages = await worker.received(2)
    await worker.assignment.delay(messages[0], FAILED, 64)
    worker.settle(*messages)
    zeros[side(rig, source.name, "replay.night.delay-64s")] = 2
    assert await worker.subscription.backlog() == 1


@on_quorum
async def test_parked_messages_are_still_listed(rig, zeros):
    worker, (message,) = await holding(rig, [b"rejected"])
    await worker.assignment.park(message, REJECTED)
    zeros[side(rig, worker.source, "parked")] = 1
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
