"""Setting messages aside, and getting them back."""

import pytest

from tests.rigs import Record

from .support import FAILED, bodies, firsts, holding, look, numbered, quiet, successor


def keyed(key, count):
    return [Record(body, key, [("n", body)]) for body in numbered(count, key)]


@pytest.mark.parametrize("ordered", [True, False], ids=["ordered", "unordered"])
async def test_a_lane_frees_room_and_gives_its_messages_back_in_order(rig, ordered):
    records = keyed(b"a", 30)
    worker, messages = await holding(rig, records[:5], ordered=ordered, read_ahead=5)
    lanes = worker.assignment.lanes
    await worker.open_lane(b"a", messages[1:], messages[:1])
    assert b"a" in lanes
    await rig.produce(worker.source, [*records[5:], Record(b"other", b"b")])
    worker.settle(await worker.saw(b"other"), messages[0])
    await worker.until(lambda: lanes == {b"a": 29}, "the lane's count")
    assert worker.recalled == {}

    worker.capacity = 0
    worker.assignment.recall(b"a", 20)
    front = await worker.recall(b"a", 3)
    await quiet()
    assert list(map(look, worker.recalled[b"a"])) == list(map(look, messages[1:4]))
    assert lanes == {b"a": 26}

    worker.settle(*front)
    worker.settles = True
    rest = bodies(await worker.recall(b"a", 26))
    assert rest == bodies(messages[4:] + worker.diverted)
    assert rest == bodies(records[4:]) if ordered else set(rest) == set(bodies(records[4:]))
    await worker.until(lambda: b"a" not in lanes, "the lane to close")
    await worker.stop()
    assert await (await successor(worker, ordered=ordered)).drain() == []


async def test_a_request_lapses_when_its_lane_closes(rig):
    records = keyed(b"a", 4)
    worker, messages = await holding(rig, records[:2], ordered=True)
    await worker.open_lane(b"a", messages)
    worker.assignment.recall(b"a", 100)
    worker.settle(*(await worker.received(4))[2:])
    await worker.until(lambda: not worker.assignment.lanes, "the lane to close")

    await rig.produce(worker.source, records[2:])
    await worker.open_lane(b"a", (await worker.received(6))[4:])
    await quiet()
    assert len(worker.messages) == 6
    assert bodies(await worker.recall(b"a", 2)) == [b"a2", b"a3"]


async def test_recalled_messages_go_back_to_the_front_with_their_history(rig):
    worker, messages = await holding(rig, keyed(b"a", 5), ordered=True)
    await worker.assignment.remember(messages[0], FAILED)
    await worker.open_lane(b"a", messages)
    front = await worker.recall(b"a", 2)
    assert front[0].history.to_row() == FAILED.to_row()

    again = FAILED._replace(attempts=3)
    await worker.assignment.remember(front[0], again)
    if worker.assignment.set_aside(b"a", front):
        rest = await worker.recall(b"a", 5)
        assert rest[0].history.to_row() == again.to_row()
    else:
        rest = front + await worker.recall(b"a", 3)
    assert list(map(look, rest)) == list(map(look, messages))


async def test_messages_keep_their_order_from_lane_to_lane(rig):
    worker, messages = await holding(rig, keyed(b"a", 6), ordered=True)
    await worker.open_lane(b"tenant", messages)
    head, *tail = await worker.recall(b"tenant", 3)
    if worker.assignment.set_aside(b"key", tail, [head]):
        assert worker.assignment.set_aside(b"key", await worker.recall(b"tenant", 3))
        tail = await worker.recall(b"key", 5)
    else:
        tail += await worker.recall(b"tenant", 3)
    assert list(map(look, [head, *tail])) == list(map(look, messages))


@pytest.mark.parametrize("ending", ["stop", "crash"])
async def test_the_next_owner_gets_each_lane_in_order(rig, ending):
    records = [record for pair in zip(keyed(b"a", 8), keyed(b"b", 8), strict=True) for record in pair]
    worker, messages = await holding(rig, records[:12], ordered=True, crashable=ending == "crash")
    a, b = messages[::2], messages[1::2]
    await worker.assignment.remember(a[3], FAILED)
    await worker.open_lane(b"a", a[2:], ahead=a[:2])
    await worker.open_lane(b"b", b)
    # Of lane a, the front is held outside it. Of lane b, one message is done and one is held.
    worker.settle((await worker.recall(b"b", 2))[0])
    await getattr(worker, ending)()
    await rig.produce(worker.source, records[12:])

    again = await (await successor(worker, ordered=True)).drain()
    a_again, b_again = (bodies(m for m in again if m.key == key) for key in (b"a", b"b"))
    if ending == "crash":
        a_again, b_again = firsts(a_again), [body for body in firsts(b_again) if body != b"b0"]
    assert a_again == numbered(8, b"a")
    assert b_again == numbered(8, b"b")[1:]
    assert next(m for m in again if m.body == b"a3").history.to_row() == FAILED.to_row()
