"""Delayed and costly copies."""

import asyncio

from tests.rigs import Record
from tidegate.broker import Source
from tidegate.history import NO_HISTORY, History
from tidegate.reasons import Reason

from .support import (
    FAILED,
    REJECTED,
    Worker,
    attempts,
    bodies,
    holding,
    look,
    numbered,
    on_logs,
    parked,
    quiet,
    successor,
)

COSTLY = History(attempts=1, reason=Reason.COSTLY)


async def round_trip(worker, message):
    """Delay a message twice, park it and redrive it. Returns each form in which it was seen."""
    seen = []
    for history in FAILED, FAILED._replace(attempts=3):
        count = len(worker.messages)
        await worker.assignment.delay(message, history, 0)
        worker.settle(message)
        seen.append(message := (await worker.received(count + 1))[count])
        assert message.history == history
    await worker.assignment.park(message, REJECTED)
    worker.settle(message)
    async with worker.broker.parking(worker.source) as parking:
        (found,) = [each async for each in parking]
        await parking.redrive([found])
    assert found.message.history == REJECTED
    redriven = (await worker.received(count + 2))[count + 1]
    assert attempts(redriven) == 0
    worker.settle(redriven)
    return [*seen, found.message, redriven]


async def test_copies_look_like_the_original_and_reach_this_group_only(rig):
    source = await rig.source()
    other_source, other_group = await rig.other_reader(source)
    await rig.produce(source, [Record(b"\x00\xff", b"key", [("b", b"\xff"), ("a", b"")], 1_700_000_000)])
    worker = await Worker.start(rig, source)
    (original,) = await worker.received(1)

    assert [look(copy) for copy in await round_trip(worker, original)] == [look(original)] * 4
    other = await Worker.start(rig, other_source, group=other_group)
    assert bodies(await other.drain()) == [b"\x00\xff"]


@on_logs
async def test_null_and_empty_stay_distinct_and_repeated_headers_stay(rig):
    headers = [("a", b"1"), ("b", None), ("a", b"")]
    records = [Record(None, b"", headers), Record(b"", None, headers)]
    worker, messages = await holding(rig, records)
    for record, message in zip(records, messages, strict=True):
        for copy in message, *await round_trip(worker, message):
            assert Record(copy.body, copy.key, list(copy.headers)) == record


async def test_a_producers_bad_tidegate_headers_are_ignored(rig):
    names = "format", "attempts", "due", "deaths", "spent", "timestamp", "offset", "partition", "lane"
    values = b"\xff", b"-1", b"inf", b"many", b"nan", b"soon", b"", b"1e999", b"\xfe"
    headers = [(f"tidegate-{name}", value) for name, value in zip(names, values, strict=True)]
    worker, (message, _) = await holding(rig, [Record(b"odd", b"key", headers), b"next"])

    assert message.history in (None, NO_HISTORY)
    for copy in await round_trip(worker, message):
        assert (copy.source, copy.id, copy.body, copy.key) == (worker.source, message.id, b"odd", b"key")


async def test_a_delay_is_never_early_nor_stuck_behind_a_longer_one(rig):
    worker, (long, short) = await holding(rig, [b"long", b"short"])
    await worker.assignment.delay(long, FAILED, 512)
    began = asyncio.get_running_loop().time()
    await worker.assignment.delay(short, FAILED, 1)
    worker.settle(long, short)

    assert bodies(await worker.received(3)) == [b"long", b"short", b"short"]
    # Brokers keep time in whole milliseconds.
    assert worker.arrivals[2] - began >= 0.998


async def test_confirmed_copies_survive_a_crash(rig):
    worker, (delayed, rejected, costly) = await holding(rig, numbered(3), crashable=True)
    await asyncio.gather(
        worker.assignment.delay(delayed, FAILED, 1),
        worker.assignment.park(rejected, REJECTED),
        worker.assignment.park(costly, COSTLY),
    )
    await worker.crash()

    worker = await successor(worker)
    (await worker.owning()).return_costly(5)
    wanted = {(delayed.id, FAILED), (costly.id, COSTLY)}
    await worker.until(lambda: wanted <= {(m.id, m.history) for m in worker.messages}, "both copies")
    assert [look(each.message) for each in await parked(worker.broker, worker.source)] == [look(rejected)]


async def test_a_delivered_copy_comes_again_until_it_is_settled(rig):
    worker, messages = await holding(rig, [b"open", b"done"])
    for message in messages:
        await worker.assignment.delay(message, FAILED, 0)
        worker.settle(message)
    await worker.received(4)
    worker.settle(await worker.saw(b"done"))
    await worker.stop()

    worker = await successor(worker)
    again = await worker.saw(b"open")
    assert (look(again), again.history.attempts) == (look(messages[0]), FAILED.attempts)
    await quiet()
    assert worker.bodies == [b"open"]


async def test_costly_messages_are_kept_apart_until_they_are_asked_for(rig):
    source = Source(await rig.source())
    await rig.produce(source.name, [Record(body, b"k", [("n", body)]) for body in numbered(5)])
    worker = await Worker.start(rig, source)
    originals = await worker.received(5)
    await asyncio.gather(*(worker.assignment.park(message, COSTLY) for message in originals))
    worker.settle(*originals)
    assert await parked(worker.broker, source.name) == []
    await quiet()
    assert len(worker.messages) == 5

    worker.assignment.return_costly(100)
    worker.assignment.return_costly(2)
    await worker.received(6)
    await quiet()
    assert len(worker.messages) <= 7

    worker.assignment.return_costly(100)
    returned = (await worker.received(10))[5:]
    assert sorted(map(look, returned)) == sorted(map(look, originals))
    assert {message.history for message in returned} == {COSTLY}
