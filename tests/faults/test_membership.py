"""Workers that join, leave, stall or are evicted."""

import asyncio
import re

import pytest

from . import faults
from .ledger import Kind
from .scenario import BOTH, cases, scenario
from .script import Script, keyed
from .stage import SESSION


@scenario("kafka")
async def test_a_member_that_joins_and_leaves_during_slow_handlers_overlaps_and_repeats_nothing(stage):
    await stage.open()
    await stage.start()
    async with stage.traffic(lambda: keyed(16, keys=16, takes=3), every=3):
        await stage.started(0)
        second = await stage.start()
        await stage.until(lambda: second.status.in_flight, "the second member to run a handler")
        await stage.terminate(second)
    await stage.check()
    assert stage.account.repeats == 0
    assert not stage.ledger.events(Kind.CANCELLED)


@cases(4, pytest.param(20, marks=pytest.mark.soak))
@scenario("kafka")
async def test_members_that_come_and_go_under_full_buffers_leave_nothing_behind(stage, rounds):
    await stage.open(dependency={"max_concurrency": 8, "adaptive": False})
    await stage.start()
    for _ in range(rounds):
        await stage.send(keyed(1000, takes=0.01))
        visitor = await stage.start()
        await stage.send(keyed(500, takes=0.01))
        await stage.until(lambda: stage.account.outcomes[visitor.pid], "the new member's first message")  # noqa: B023
        await stage.terminate(visitor)
    await stage.check()
    assert stage.account.repeats == 0


@cases("paused", "full")
@scenario("kafka")
async def test_a_worker_that_reads_nothing_for_two_sessions_is_not_evicted(stage, state):
    await stage.open(
        settings={"buffer_messages": 100}, options={"session_timeout": 6, "rebalance_timeout": 6}
    )
    worker = await stage.start()
    await stage.finished(await stage.send(keyed(50)))
    if state == "paused":
        await stage.pause()
    sent = await stage.send(keyed(500, keys=500, act="hang"))
    await stage.running_for(worker, 2 * SESSION + 1)
    assert (state == "full") == any(serial in stage.account.update().first_start for serial in sent)
    stage.switch("pause", False)
    stage.switch("release")
    await stage.check()
    assert "evicted" not in worker.output()
    assert len(stage.ledger.events(Kind.STARTED)) == 550


@scenario(*BOTH)
async def test_a_worker_that_thaws_after_its_eviction_starts_nothing_that_it_held(stage):
    await stage.open(partitions=1, evicting=True, dependency={"max_concurrency": 4, "adaptive": False})
    old = await stage.start()
    sent = await stage.send(keyed(200, keys=20, takes=0.05))
    await stage.progress(20)
    async with faults.frozen(stage, old):
        await stage.start()
        await stage.finished(sent)
    await stage.running_for(old, 1)
    await stage.check()
    events = [event.kind for event in stage.ledger.events() if event.pid == old.pid]
    # One call may have been on its way into the handler.
    assert events[events.index(Kind.FROZEN) :].count(Kind.STARTED) <= 1


@scenario(*BOTH)
async def test_a_plain_function_that_blocks_for_three_sessions_does_no_harm(stage):
    await stage.open(threaded_every=1, evicting=True)
    worker = await stage.start()
    blocking, *_ = await stage.send([Script("blocks", act="block", wait=3 * SESSION), Script("blocks")])
    await stage.started(blocking)
    await stage.finished(await stage.send(keyed(200)))
    assert blocking not in stage.account.first_finish
    await stage.check()
    assert len(stage.ledger.events(Kind.STARTED)) == 202
    assert "evicted" not in worker.output()
    assert "disconnected" not in worker.output()


@scenario(*BOTH)
async def test_an_async_function_that_blocks_for_three_sessions_is_reported_and_loses_nothing(stage):
    await stage.open(partitions=1, evicting=True)
    worker = await stage.start()
    await stage.until(lambda: worker.status.assigned, "an owner")
    other = await stage.start()
    with stage.disturbing(worker, other):
        good = keyed(100, takes=0.01)
        await stage.send([*good, Script("k1", act="block", wait=3 * SESSION), *good])
        await stage.until(
            lambda: re.search(r"stood still for \d\d", worker.output() + other.output()), "the report"
        )
        await asyncio.gather(stage.running_for(worker, 1), stage.running_for(other, 1))
    await stage.finished(await stage.send(good))
    await stage.check()
