"""Commits that are slow, large or interrupted."""

import asyncio
import random
import time

from tests.contract.support import FAILED, numbered
from tidegate.history import History

from .support import commits_reach, committed, side, start

# Their histories are more than a commit's metadata holds.
MANY = 600


def remember_all(sink):
    dues = random.Random(0)
    calls = [sink.assignment.remember(each, History(due=dues.uniform(0, 1e9))) for each in sink.held]
    return asyncio.gather(*calls)


async def test_a_snapshot_that_cannot_be_written_holds_up_no_other_commit(rig, monkeypatch):
    large, other = await rig.source(), await rig.source()
    await rig.produce(large, numbered(MANY))
    await rig.produce(other, numbered(2))
    stuck = await start(rig, large)
    free = await rig.subscribe(stuck.broker, other)
    await stuck.received(MANY)
    first, second = await free.received(2)

    member, state = stuck.subscription.member, side(rig, large, "state")
    find = member.cluster.find_leader
    with monkeypatch.context() as patch:
        patch.setattr(member.cluster, "find_leader", lambda each: None if each.topic == state else find(each))
        remembered = remember_all(stuck)
        await stuck.until(lambda: any(each.topic == state for each in member.producer._queues))
        free.settle(first)
        await asyncio.wait_for(free.assignment.remember(second, FAILED), 3)
        free.settle(second)
        await free.subscription.close()
        assert (await committed(rig, other)).offset == 2
        assert not remembered.done()
    await remembered
    assert (await committed(rig, large)).metadata.startswith("tidegate:1@")


async def test_a_commit_encodes_no_history_again(rig, monkeypatch):
    source = await rig.source()
    await rig.produce(source, numbered(MANY))
    sink = await start(rig, source)
    messages = await sink.received(MANY)
    await remember_all(sink)

    encoded, to_row = [], History.to_row
    monkeypatch.setattr(History, "to_row", lambda history: encoded.append(history) or to_row(history))
    sink.settle(messages[0])
    await commits_reach(rig, source, 1)
    assert len(encoded) == 0
    await sink.broker.close()
    assert all(each.history.due for each in await (await start(rig, source)).received(MANY - 1))


async def test_a_close_during_a_handover_keeps_the_last_commit(rig, monkeypatch):
    source = await rig.source()
    await rig.produce(source, numbered(2))
    sink = await start(rig, source)
    first, second = await sink.received(2)
    cluster = sink.subscription.member.cluster
    ask, in_flight, drained = cluster.ask_coordinator, asyncio.Event(), asyncio.Event()

    async def ask_slowly(group, channel, *rest):
        reply = await ask(group, channel, *rest)
        if channel == "commit" and sink.revocations:
            in_flight.set()
            await asyncio.sleep(0.1)
        return reply

    async def drain(assignment):
        assignment.settle(first)
        await in_flight.wait()
        assignment.settle(second)
        drained.set()

    monkeypatch.setattr(cluster, "ask_coordinator", ask_slowly)
    sink.on_revoke = drain
    sink.subscription._restart()
    await drained.wait()
    await sink.broker.close()
    assert (await committed(rig, source)).offset == 2


async def test_retries_that_are_not_due_yet_share_a_commit(rig, monkeypatch):
    source = await rig.source()
    await rig.produce(source, numbered(22))
    sink = await start(rig, source)
    first, urgent, *others = await sink.received(22)
    monkeypatch.setattr("tidegate_kafka.commits._SHARED_INTERVAL", 60)
    monkeypatch.setattr("tidegate_kafka.commits._INTERVAL", 60)
    await sink.assignment.remember(first, History(attempts=1))
    before = await committed(rig, source)

    later = History(attempts=1, due=time.time() + 600)
    patient = asyncio.gather(*(sink.assignment.remember(each, later) for each in others))
    await asyncio.sleep(0.2)
    assert not patient.done()
    assert await committed(rig, source) == before

    await asyncio.wait_for(sink.assignment.remember(urgent, History(attempts=1, due=time.time() + 0.1)), 10)
    await asyncio.wait_for(patient, 10)
    await sink.broker.close()
    assert [each.history.attempts for each in await (await start(rig, source)).received(22)] == [1] * 22
