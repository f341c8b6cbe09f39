"""The queues that lanes take, alone and among competing workers."""

import asyncio
import random

from tests.contract.support import Worker, bodies, firsts, holding, numbered, successor
from tests.contract.test_lanes import keyed
from tests.rigs import Record
from tidegate.broker import Source
from tidegate.reasons import Reason

from .support import on_both, on_classic, on_quorum, side, worker_at


@on_classic
async def test_a_full_pool_refuses_a_new_lane_until_one_has_drained(rig):
    source = Source(await rig.source(), ordered=True)
    await rig.produce(source.name, [*keyed(b"a", 2), *keyed(b"b", 1)])
    worker = await worker_at(rig, rig.url, source, lanes=1)
    a0, a1, b0 = await worker.received(3)
    assert worker.assignment.set_aside(b"a", [a0])
    assert not worker.assignment.set_aside(b"b", [b0])
    assert worker.assignment.set_aside(b"a", [a1])

    worker.settle(*await worker.recall(b"a", 2))
    await worker.open_lane(b"b", [b0])
    assert bodies(await worker.recall(b"b", 1)) == [b"b0"]


@on_classic
async def test_only_so_many_bytes_go_back_to_the_front(rig):
    worker, messages = await holding(rig, [Record(bytes(5 << 20), b"a")] * 2, ordered=True)
    await worker.open_lane(b"a", messages)
    recalled = await worker.recall(b"a", 2)
    assert not worker.assignment.set_aside(b"a", recalled)
    assert worker.assignment.set_aside(b"a", recalled[1:], recalled[:1])
    assert await worker.recall(b"a", 1) == recalled[1:]


@on_quorum
async def test_another_worker_drains_the_lane_of_one_that_died(rig):
    first, messages = await holding(rig, keyed(b"a", 40), crashable=True)
    second = await successor(first)
    await second.owning()
    await first.open_lane(b"a", messages)
    await first.recall(b"a", 5)
    await second.until(lambda: b"a" in second.assignment.lanes, "the lane to show")
    await first.crash()

    def all_seen():
        second.assignment.recall(b"a", 100)
        return set(second.bodies) == set(bodies(messages))

    await second.until(all_seen, "every message")


@on_classic
async def test_workers_that_take_the_same_queue_for_different_lanes_sort_it_out(rig):
    first, a = await holding(rig, keyed(b"a", 10), read_ahead=10)
    second = await successor(first, read_ahead=10)
    await rig.produce(first.source, keyed(b"b", 10))
    b = await second.received(10)
    first.settles = second.settles = True
    assert first.assignment.set_aside(b"a", a)
    assert second.assignment.set_aside(b"b", b)

    def back():
        for worker in first, second:
            for lane in list(worker.assignment.lanes):
                worker.assignment.recall(lane, 100)
        return sorted(first.bodies[10:] + second.bodies[10:]) == bodies(a + b)

    await first.until(back, "every message, once")
    for worker in first, second:
        assert all(each.key == lane for lane, some in worker.recalled.items() for each in some)


@on_classic
async def test_a_lane_is_found_without_its_record(rig):
    worker, messages = await holding(rig, keyed(b"a", 5), ordered=True)
    await worker.open_lane(b"a", messages)
    await worker.stop()
    await rig.delete(side(rig, worker.source, "state"))
    await rig.produce(worker.source, [Record(b"a5", b"a")])
    assert bodies(await (await successor(worker, ordered=True)).drain()) == numbered(6, b"a")


@on_both
async def test_key_order_survives_lanes_opening_and_closing_through_crashes(rig):
    source, dice, done = Source(await rig.source(), ordered=True), random.Random(2), []
    keys = b"a", b"b", b"c"
    await rig.produce(source.name, [Record(b"%d" % n, key) for n in range(300) for key in keys])

    def step(worker):
        key = dice.choice(keys)
        held = [message for message in worker.held if message.key == key]
        if key in worker.assignment.lanes:
            worker.assignment.recall(key, dice.choice([0, 5, 100]))
        elif len(held) > 3 and dice.random() < 0.3 and worker.assignment.set_aside(key, held[3:], held[:3]):
            worker.held = [message for message in worker.held if message not in held[3:]]
            return
        finished = held[: dice.choice([0, 1, 60])]
        done.extend((key, message.body) for message in finished)
        worker.settle(*finished)
        worker.held = [message for message in worker.held if message not in finished]

    while len(set(done)) < 900:
        worker = await Worker.start(rig, source, read_ahead=dice.choice([20, 300]), crashable=True)
        await worker.owning()
        for _ in range(dice.randrange(80)):
            step(worker)
            await asyncio.sleep(dice.random() / 200)
        await (worker.stop() if dice.random() < 0.3 else worker.crash())
    for key in keys:
        assert [body for found, body in firsts(done) if found == key] == numbered(300)


@on_quorum
async def test_a_lane_with_a_delivery_limit_is_refused(rig):
    source = await rig.source()
    lane = await rig.source(name=side(rig, source, "lane-0"))
    worker = await Worker.start(rig, source)
    assert {each.name: each.status for each in await worker.broker.inspect(Source(source))}[lane] == "unsafe"
    await worker.until(lambda: lane in worker.troubles.get(Reason.UNREADABLE, ""), "a report")
    assert worker.assignments == []


@on_classic
async def test_a_producers_delivery_count_does_not_reorder_a_classic_lane(rig):
    records = [Record(b"%d" % n, b"a", [("x-delivery-count", n)]) for n in range(5)]
    worker, messages = await holding(rig, records, ordered=True)
    await worker.open_lane(b"a", messages)
    await worker.recall(b"a", 5)
    await worker.stop()
    assert bodies(await (await successor(worker, ordered=True)).drain()) == numbered(5)
