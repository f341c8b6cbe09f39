"""Traffic that would fill a worker's memory, or stall it."""

import time

import pytest

from .ledger import Kind
from .scenario import BOTH, REAL, cases, ordered_or_not, scenario
from .script import ALWAYS, Script, keyed

SOAK = [pytest.mark.soak, pytest.mark.timeout(1200)]
HOUR = 3600


@scenario(*REAL)
async def test_one_key_that_always_fails_does_not_hold_up_four_others(stage):
    await stage.open(partitions=1, attempts=ALWAYS + 1, settings={"buffer_messages": 500})
    bad = Script("bad", act="fail", times=ALWAYS)
    sent = await stage.send([bad, *keyed(4, keys=4)] * 2000)
    stage.left_waiting = set(sent[::5])
    worker = await stage.start()
    await stage.check()
    assert worker.status.most_lanes
    assert {event.serial for event in stage.ledger.events(Kind.FAILED)} == {0}


@cases(10_000, pytest.param(100_000, marks=SOAK))
@scenario(*BOTH)
async def test_keys_and_tenants_that_are_seen_once_leave_nothing_behind(stage, count):
    await stage.open(tenants=True, settings={"buffer_messages": 500})
    stage.switch("scrape")
    worker = await stage.start()

    async def after_strangers():
        first = len(stage.scripts)
        await stage.finished(
            await stage.send([Script(f"k{n}", f"t{n}") for n in range(first, first + count)])
        )
        await stage.running_for(worker, 1)
        return worker.status

    before = await after_strangers()
    idle = count / 1000 - 8
    await stage.running_for(worker, idle / 2)
    await stage.pause()
    await stage.running_for(worker, idle / 2)
    stage.switch("pause", False)
    await after_strangers()
    after = await after_strangers()
    # Up to 4,096 idle tenants are remembered, at 9 blocks each. There were twice `count` more.
    await stage.until(lambda: worker.status.blocks < before.blocks + 40_000, lambda: f"{before}, {after}")
    assert after.tasks < before.tasks + 500
    assert len(after.metrics) <= len(before.metrics) + 50
    await stage.check()


@cases(
    pytest.param((2000, True), id="ordered"),
    pytest.param((2000, False), id="unordered"),
    pytest.param((100_000, True), id="ordered-100000", marks=SOAK),
    pytest.param((100_000, False), id="unordered-100000", marks=SOAK),
)
@scenario(*BOTH)
async def test_messages_deferred_for_an_hour_take_no_memory_and_hold_up_nothing(stage, case):
    count, ordered = case
    await stage.open(ordered=ordered, settings={"buffer_messages": 1000, "buffer_bytes": 4 << 20})
    worker = await stage.start()
    for first in range(0, count, 1000):
        # RabbitMQ has a queue for each blocked key, 32 at most.
        keys = count if stage.rig.partitioned else 20
        deferring = Script(act="defer", times=ALWAYS, wait=HOUR, size=10_000)
        scripts = [deferring._replace(key=f"d{n % keys}") for n in range(first, first + 1000)]
        stage.left_waiting.update(await stage.send(scripts))
    late = await stage.send(keyed(10))
    await stage.until(lambda: not stage.outstanding(), "the late ones", 60 + count / 200)
    await stage.check()
    assert all(serial in stage.account.first_finish for serial in late)
    assert worker.status.most_bytes < count * 10_000 / 4


@ordered_or_not
@scenario(*BOTH)
async def test_odd_timestamps_and_steps_of_the_clock_stall_nothing(stage, ordered):
    await stage.open(ordered=ordered, retry_wait=2, module="tests.faults.stepping")
    stage.switch("scrape")
    await stage.start()
    for step in 0, 300, -300:
        # Kafka refuses a record that is more than an hour ahead.
        dates = time.time() + HOUR - 60, time.time() - 365 * 24 * HOUR
        failures = len(stage.ledger.events(Kind.FAILED))
        scripts = [Script(f"k{n % 10}", act="" if n else "fail", timestamp=dates[n % 2]) for n in range(100)]
        sent = await stage.send(scripts)
        await stage.until(lambda: len(stage.ledger.events(Kind.FAILED)) > failures, "the failure")  # noqa: B023
        (stage.folder / "step").write_text(str(step))
        await stage.finished(sent)
    await stage.check()
