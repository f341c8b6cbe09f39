"""Skipping and re-reading, at a size where one fetch does not cover a lane."""

import random

from tests.contract.support import FAILED, bodies, numbered
from tests.rigs import Record, RecordingSink
from tidegate_kafka import lanes

from .support import commits_reach, start


class Sorter(RecordingSink):
    """Sets aside every new message under its key, except the quiet ones, and settles the rest."""

    def __init__(self):
        super().__init__(settle=True)
        self.passed = 0

    def deliver(self, messages, lane=None):
        if lane is not None:
            return super().deliver(messages, lane)
        self.passed += len(messages)
        for message in messages:
            if message.key == b"quiet":
                super().deliver([message])
            else:
                assert self.assignment.set_aside(message.key, [message])
        return None


async def test_floods_and_small_lanes_come_back_in_order_and_a_restart_repeats_nothing(rig):
    source = await rig.source(partitions=3)
    draw = random.Random(2)
    keys = [draw.choice([b"quiet", b"flood", b"deluge", b"%d" % draw.randrange(2000)]) for _ in range(20_000)]
    sent = [Record(body.ljust(300), key) for body, key in zip(numbered(len(keys)), keys, strict=True)]
    await rig.produce(source, sent)
    first = await start(rig, source, sink=Sorter())
    await first.until(lambda: first.passed == len(sent))
    assert await first.subscription.backlog() == len(sent) - keys.count(b"quiet")

    for lane in list(first.assignment.lanes):
        first.assignment.recall(lane, 2500)
    await first.until(
        lambda: sum(first.assignment.lanes.values()) == keys.count(b"flood") + keys.count(b"deluge") - 5000
    )
    assert first.assignment.lanes.keys() == {b"flood", b"deluge"}
    await first.broker.close()

    second = await start(rig, source, settle=True)
    await second.received(len(sent) - len(first.messages))
    received = [Record(each.body, each.key) for each in first.messages + second.messages]
    assert sorted(received, key=lambda each: each.key) == sorted(sent, key=lambda each: each.key)


async def test_a_delayed_copy_can_be_set_aside(rig):
    source = await rig.source()
    await rig.produce(source, [b"body"])
    sink = await start(rig, source)
    (message,) = await sink.received(1)
    await sink.assignment.delay(message, FAILED, 0)
    original, copy = await sink.received(2)
    assert sink.assignment.set_aside(b"lane", [copy])
    sink.assignment.recall(b"lane", 1)
    await sink.received(3)
    assert [(each.id, each.history) for each in sink.recalled[b"lane"]] == [(original.id, FAILED)]
    assert bodies(sink.messages) == [b"body"] * 3


async def test_recalled_messages_take_none_of_the_read_ahead(rig):
    source = await rig.source()
    await rig.produce(source, numbered(5))
    sink = await start(rig, source, read_ahead=2)
    first = await sink.received(2)
    assert sink.assignment.set_aside(b"lane", first)
    fresh = (await sink.received(4))[2:]
    sink.assignment.recall(b"lane", 2)
    await sink.received(6)
    sink.settle(fresh[0])
    await sink.saw(b"4")


async def test_a_lane_passes_all_that_retention_took_in_one_fetch(rig, monkeypatch):
    fetches = []

    async def counted(*arguments, read=lanes.read):
        fetches.append(arguments)
        return await read(*arguments)

    monkeypatch.setattr(lanes, "read", counted)
    source = await rig.source()
    await rig.produce(source, [Record(body, key) for body in numbered(200) for key in (b"one", b"other")])
    sink = await start(rig, source, sink=Sorter())
    await sink.until(lambda: sink.passed == 400)
    await rig.truncate(source)
    await rig.produce(source, [Record(b"kept", b"one")])
    await sink.until(lambda: sink.passed == 401)

    sink.assignment.recall(b"one", 1)
    await sink.saw(b"kept")
    assert (sink.lost, dict(sink.assignment.lanes), len(fetches)) == (200, {b"other": 200}, 1)
    sink.assignment.recall(b"other", 1)
    await commits_reach(rig, source, 401)
    assert (sink.lost, dict(sink.assignment.lanes)) == (400, {})
