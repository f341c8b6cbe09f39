"""Epochs, hand-overs and crashes."""

import asyncio

import pytest

from tests.rigs import Record
from tidegate.broker import Source
from tidegate.errors import BrokerError
from tidegate.history import SUSPECTED, History

from .support import (
    FAILED,
    REJECTED,
    Worker,
    bodies,
    firsts,
    holding,
    numbered,
    on_logs,
    parked,
    quiet,
    successor,
)


async def assert_ended(assignment, message):
    assignment.settle(message)
    assignment.set_aside(b"late", [message])
    assignment.recall(b"late", 1)
    with pytest.raises(BrokerError):
        await assignment.remember(message, FAILED)
    with pytest.raises(BrokerError):
        await assignment.delay(message, FAILED, 0)
    with pytest.raises(BrokerError):
        await assignment.park(message, REJECTED)


async def test_a_crash_repeats_only_what_was_unsettled_a_second_before(rig):
    worker, messages = await holding(rig, numbered(10), ordered=True, crashable=True)
    worker.settle(*messages[:4:-1], *messages[1:4])
    # The promised second, and another for a loaded machine.
    await asyncio.sleep(0 if rig.kind == "memory" else 2)
    await worker.crash()

    again = await (await successor(worker, ordered=True)).drain()
    assert bodies(again) == [b"0", b"4"]
    assert again[0].history is SUSPECTED


@pytest.mark.parametrize("ordered", [True, False], ids=["ordered", "unordered"])
async def test_remembered_histories_come_back_after_a_crash(rig, ordered):
    records = [Record(body, b"k") for body in numbered(4)]
    worker, messages = await holding(rig, records, ordered=ordered, crashable=True)
    alone = History(deaths=2, deaths_alone=1)
    await worker.assignment.remember(messages[0], History(attempts=1))
    await asyncio.gather(
        worker.assignment.remember(messages[0], FAILED), worker.assignment.remember(messages[2], alone)
    )
    await worker.crash()

    worker = await successor(worker, ordered=ordered)
    await worker.drain()

    def has(message, history):
        return any(
            m.id == message.id and m.history and m.history.to_row() == history for m in worker.messages
        )

    await worker.until(lambda: has(messages[0], FAILED.to_row()) and has(messages[2], alone.to_row()))
    if ordered:
        assert firsts(worker.bodies)[:4] == numbered(4)
        assert worker.messages[0].history.to_row() == FAILED.to_row()
    assert set(worker.bodies) >= set(numbered(4))


async def test_a_remembered_message_that_is_settled_does_not_come_back(rig):
    worker, (done, waiting) = await holding(rig, [b"done", b"waiting"], ordered=True)
    await asyncio.gather(
        worker.assignment.remember(done, FAILED), worker.assignment.remember(waiting, FAILED)
    )
    worker.settle(done)
    await worker.stop()

    (again,) = await (await successor(worker, ordered=True)).drain()
    assert (again.id, again.history.to_row()) == (waiting.id, FAILED.to_row())


async def test_an_ended_assignment_changes_nothing(rig):
    worker, (message,) = await holding(rig, [b"held"])
    ended = worker.assignment
    await worker.subscription.close()
    sink = await rig.subscribe(worker.broker, worker.source)
    await sink.received(1)
    await assert_ended(ended, message)
    await sink.subscription.close()

    assert await parked(worker.broker, worker.source) == []
    assert bodies(await (await successor(worker)).drain()) == [b"held"]


async def test_an_ordered_source_has_one_owner_at_a_time(rig):
    workers = []

    class Jealous(Worker):
        def deliver(self, messages, lane=None):
            if any(other.held for other in workers if other is not self):
                self.breaches.append("two owners at once")
            super().deliver(messages, lane)

    source = Source(await rig.source(), ordered=True)
    await rig.produce(source.name, numbered(8))
    workers.append(first := await Jealous.start(rig, source, read_ahead=4))
    messages = await first.received(4)
    first.settle(messages[0], messages[2])
    await first.received(6)
    workers.append(second := await Jealous.start(rig, source))
    await quiet()
    await first.stop()

    await second.until(lambda: len(second.held) >= 6, "the hand-over")
    assert bodies(second.held) == [b"1", b"3", b"4", b"5", b"6", b"7"]


@on_logs
async def test_members_split_partitions_and_keep_what_was_done_during_the_revocation(rig):
    source = await rig.source(partitions=2)
    await rig.produce(source, [Record(body, body) for body in numbered(20)])
    first = await Worker.start(rig, source)
    done, remembered, rejected, late, *rest = await first.received(20)
    ended = first.assignment
    fresh = [Record(body, body) for body in numbered(10, b"fresh")]

    async def finish(assignment):
        first.on_revoke = None
        await rig.produce(source, fresh)
        await quiet()
        assert second.messages == []
        await assignment.remember(remembered, FAILED)
        await assignment.park(rejected, REJECTED)
        first.settle(done, rejected)

    first.on_revoke = finish
    second = await Worker.start(rig, source)
    await second.until(lambda: second.held and first.held and len(first.held + second.held) >= 28, "a split")
    await assert_ended(ended, late)

    assert first.revocations[0] > 0
    held = {message.id: message for message in first.held + second.held}
    assert sorted(bodies(first.held + second.held)) == sorted(bodies([remembered, late, *rest, *fresh]))
    assert held[remembered.id].history.to_row() == FAILED.to_row()
    assert held[late.id].history is None
    assert [each.message.id for each in await parked(first.broker, source)] == [rejected.id]
