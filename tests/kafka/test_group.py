"""Membership: rebalances, leases and evictions."""

import asyncio
import time

import pytest

from tests.contract.support import bodies, numbered, quiet
from tests.rigs import Record, RecordingSink, eventually
from tidegate import App
from tidegate.errors import BrokerError
from tidegate.reasons import Reason
from tidegate_kafka import group as group_module
from tidegate_kafka.protocol import HeartbeatRequest

from .support import commits_reach, committed, consumer, evict, put, start

BRISK = "heartbeat_interval=50ms"


async def caught_up(rig, source):
    async def done():
        return await rig.unsettled(source) == 0

    await eventually(done, "a lag of 0")


async def test_nothing_moves_until_its_owner_has_drained_and_late_results_move_nothing(rig):
    source = await rig.source(partitions=2)
    for partition in 0, 1:
        await put(rig, source, partition, numbered(3))
    first = await start(rig, source, BRISK)
    messages = await first.received(6)
    old, drained = first.assignment, asyncio.Event()

    async def drain(assignment):
        await drained.wait()
        for message in messages:
            if message.offset == 0:
                assignment.settle(message)

    first.on_revoke = drain
    second = await start(rig, source, BRISK)
    await first.until(lambda: first.revocations)
    await quiet()
    assert second.assignment is None
    assert old.lease > time.monotonic()

    drained.set()
    assert [(each.body, each.history) for each in await second.received(2)] == [(b"1", None), (b"2", None)]
    for message in messages:
        old.settle(message)
    assert old.lease < time.monotonic()
    await first.broker.close()
    await second.broker.close()
    assert [(await committed(rig, source, partition)).offset for partition in (0, 1)] == [1, 1]


async def test_members_that_come_and_go_under_full_buffers_repeat_nothing(rig):
    source = await rig.source(partitions=4)
    await rig.produce(source, [Record(body, body) for body in numbered(2000)])
    finished = []

    def worker():
        sink = RecordingSink()

        async def finish_some(assignment):
            finished.extend(sink.held[::3])
            sink.settle(*sink.held[::3])

        sink.on_revoke = finish_some
        return start(rig, source, BRISK, sink=sink, read_ahead=30)

    steady = await worker()
    for _ in range(20):
        visitor = await worker()
        await visitor.received(30)
        visitor.subscription.resize(0)
        await visitor.revoke(0)
        await visitor.broker.close()
    steady.on_revoke = None
    await steady.until(lambda: steady.assignment and len(steady.assignment.share.topic_ids) == 4 + 6)
    rest = len(steady.messages) - len(steady.held)
    steady.settles = True
    steady.settle(*steady.held)
    await caught_up(rig, source)
    assert sorted(bodies(finished + steady.messages[rest:])) == sorted(numbered(2000))
    assert await steady.subscription.backlog() == 0


async def test_a_slow_revocation_under_busy_commits_causes_no_storm(rig):
    source = await rig.source(partitions=6)
    slow, other = [await start(rig, source, BRISK, settle=True) for _ in range(2)]
    await eventually(lambda: slow.assignment and other.assignment)
    before = [len(each.revocations) for each in (slow, other)]
    slow.on_revoke = lambda _: asyncio.sleep(1)

    newcomer = await start(rig, source, BRISK, settle=True)
    sent = 0
    while len({message.partition for message in newcomer.messages}) < 2:
        await put(rig, source, sent % 6, [b"%d" % sent])
        sent += 1
        await asyncio.sleep(0.005)
    await caught_up(rig, source)
    assert [len(each.revocations) for each in (slow, other)] == [count + 1 for count in before]
    assert len(newcomer.revocations) <= 1
    assert sorted(slow.bodies + other.bodies + newcomer.bodies) == sorted(numbered(sent))


async def test_a_rebalance_of_one_source_leaves_the_others_and_their_pauses_alone(rig):
    shared, own = await rig.source(partitions=2), await rig.source()
    for source, partition in (shared, 0), (shared, 1), (own, 0):
        await put(rig, source, partition, [b"waiting"])
    paused = await start(rig, shared, BRISK, read_ahead=0)
    await paused.owning()
    running = await rig.subscribe(paused.broker, own)
    await running.received(1)

    other = await start(rig, shared, BRISK)
    await other.received(1)
    await paused.owning()
    await quiet()
    assert (paused.messages, len(paused.revocations), running.revocations) == ([], 1, [])
    paused.subscription.resize(10)
    assert {each.partition for each in await paused.received(1) + other.messages} == {0, 1}

    await running.subscription.close()
    again = await rig.subscribe(paused.broker, own)
    assert bodies(await again.received(1)) == [b"waiting"]
    assert len(paused.revocations) == 1


async def test_an_evicted_worker_loses_its_lease_and_commits_nothing(rig):
    source = await rig.source()
    await rig.produce(source, numbered(3))
    first = await start(rig, source, BRISK)
    messages = await first.received(3)
    old, done = first.assignment, asyncio.Event()

    async def finish_late(assignment):
        await done.wait()
        for message in messages:
            assignment.settle(message)

    first.on_revoke = finish_late
    await evict(rig)
    await first.until(lambda: first.revocations)
    assert first.revocations == [0]
    assert old.lease < time.monotonic()
    done.set()
    assert bodies(await first.received(6)) == numbered(3) * 2
    assert (await committed(rig, source)).offset == 0


async def test_the_lease_moves_only_while_the_broker_answers(rig):
    source = await rig.source()
    proxy = await rig.proxy()
    broker = rig.broker(f"{proxy.url}?{BRISK}")
    await broker.connect(rig.group)
    sink = await rig.subscribe(broker, source, read_ahead=0)
    assignment = await sink.owning()
    lease = assignment.lease
    await sink.until(lambda: assignment.lease > lease)

    proxy.black_hole()
    silenced = time.monotonic()
    await quiet()
    proxy.heal()
    assert assignment.lease <= silenced + 8
    await sink.until(lambda: assignment.lease > silenced + 8)
    assert sink.revocations == []


async def test_a_static_member_restarts_without_disturbing_the_group(rig):
    source = await rig.source(partitions=2)
    steady = await start(rig, source, f"{BRISK}&group_instance_id=steady", settle=True)
    await steady.owning()
    first = await start(rig, source, f"{BRISK}&group_instance_id=restarts", settle=True)
    await eventually(lambda: first.assignment and steady.assignment)
    await first.broker.close()
    await quiet()

    second = await start(rig, source, f"{BRISK}&group_instance_id=restarts", settle=True)
    for partition in 0, 1:
        await put(rig, source, partition, [b"one each"])
        await commits_reach(rig, source, 1, partition)
    assert (len(steady.revocations), len(steady.messages), len(second.messages)) == (1, 1, 1)

    double = await start(rig, source, f"{BRISK}&group_instance_id=restarts")
    await second.until(lambda: "Another process" in second.troubles.get(Reason.DISCONNECTED, ""))
    await double.owning()
    await quiet()
    assert (second.assignment, double.revocations) == (None, [])


async def test_a_static_member_that_restarts_while_it_drains_still_hands_over(rig):
    source = await rig.source(partitions=2)
    first = await start(rig, source, f"{BRISK}&group_instance_id=restarts")
    await first.owning()
    first.on_revoke = lambda _: asyncio.Event().wait()
    newcomer = await start(rig, source, BRISK)
    await first.until(lambda: first.revocations)
    await first.broker.close()

    second = await start(rig, source, f"{BRISK}&group_instance_id=restarts")
    for partition in 0, 1:
        await put(rig, source, partition, [b"one each"])
    assert {each.partition for each in await second.received(1) + await newcomer.received(1)} == {0, 1}


async def test_a_group_with_other_clients_is_waited_for_and_taken_over_where_they_stopped(rig):
    source = await rig.source()
    await rig.produce(source, numbered(2))
    async with consumer(rig, source, group_id=rig.group, auto_offset_reset="earliest") as legacy:
        await legacy.getone()
        sink = await start(rig, source)
        await sink.until(lambda: "not Tidegate workers" in sink.troubles.get(Reason.DISCONNECTED, ""))
    assert bodies(await sink.received(1)) == [b"1"]
    assert not sink.troubles


async def test_a_lease_that_ran_out_is_won_back_by_joining_again(rig):
    source = await rig.source()
    sink = await start(rig, source)
    assignment = await sink.owning()
    group = sink.subscription.member.group
    generation, group.lease = group.generation, 0
    await sink.until(lambda: group.generation > generation and group.lease > time.monotonic())
    assert (assignment.lease, sink.revocations) == (group.lease, [])


async def test_a_coordinator_that_is_silent_is_reported_with_the_request_and_a_likely_cause(rig):
    proxy = await rig.proxy()
    broker = rig.broker(proxy.url)
    await broker.connect(rig.group)
    cluster, request = broker._link.cluster, HeartbeatRequest(rig.group, 1, "member", None)
    await cluster.ask_coordinator(rig.group, "heartbeat", request)
    proxy.black_hole()
    report = f"no answer in 0.3 s to Heartbeat for the group '{rig.group}'.* too few in-sync replicas"
    with pytest.raises(BrokerError, match=report):
        await cluster.ask_coordinator(rig.group, "heartbeat", request, 1 / 3)
    proxy.heal()


async def test_a_session_follows_repeated_stalls_and_the_lease_does_not(rig, monkeypatch, caplog):
    sink = await start(rig, await rig.source(), BRISK)
    group, asked = sink.subscription.member.group, []

    def join_request(name, *fields, make=group_module.JoinGroupRequest):
        asked.append(fields[:2])
        return make(name, *fields)

    monkeypatch.setattr(group_module, "JoinGroupRequest", join_request)
    # The last is over the broker's `group.max.session.timeout.ms`.
    for stall, most, timeouts in (
        (15, 300, (25_000, 30_000)),
        (1000, 300, (300_000, 300_000)),
        (0, 300, (10_000, 30_000)),
        (5000, 5000, (10_000, 30_000)),
    ):
        monkeypatch.setattr(group._stalls, "dropped", lambda stall=stall: stall)
        monkeypatch.setattr(group_module, "LONGEST_WAIT", most)
        old = await sink.owning()
        await evict(rig)
        await sink.until(lambda old=old: sink.assignment not in (None, old))
        assert asked[-1] == timeouts
        assert sink.assignment.lease < time.monotonic() + 10
    assert caplog.text.count("plain `def`") == 3
    assert "group.max.session.timeout.ms" in caplog.text


@pytest.mark.soak
async def test_a_message_that_blocks_the_loop_is_finished_and_nothing_is_parked(rig):
    source, runs = await rig.source(), []
    app = App(rig.broker(f"{rig.url}?session_timeout=6"), group=rig.group)

    @app.handler(source)
    async def handle(body: bytes):
        if body == b"slow":
            time.sleep(7.5)  # noqa: ASYNC251
        await asyncio.sleep(0.5)
        runs.append(body)

    await rig.produce(source, [Record(body, b"key") for body in (b"before", b"slow", b"after")])
    async with app.running():
        await eventually(lambda: b"after" in runs, "the last message", 60)
        assert not app.engine.intakes[source].tally.counts
    assert await rig.unsettled(source) == 0
