"""Workers that are stopped or killed."""

import asyncio

from .ledger import Kind
from .scenario import BOTH, REAL, ordered_or_not, scenario
from .script import Script, keyed


@scenario(*BOTH)
async def test_work_finished_behind_a_hung_message_is_not_repeated_after_a_kill(stage):
    await stage.open(partitions=1)
    hung, *others = await stage.send([Script("hung", act="hang"), *keyed(9)])
    worker = await stage.start()
    await stage.finished(others)
    # Twice the second within which a settlement reaches the broker.
    await stage.running_for(worker, 2)
    stage.kill(worker)
    stage.switch("release")
    await stage.start()
    await stage.check()
    assert len(stage.ledger.events(Kind.STARTED, hung)) == 2
    assert stage.account.repeats == 0


@scenario(*BOTH)
async def test_a_handler_that_outlasts_the_grace_runs_again_uncharged(stage):
    await stage.open(attempts=1, settings={"grace": 1})
    (slow,) = await stage.send([Script("slow", act="hang")])
    worker = await stage.start()
    await stage.started(slow)
    await stage.terminate(worker)
    assert stage.ledger.events(Kind.CANCELLED, slow)
    assert await stage.rig.unsettled(stage.source) == 1
    stage.switch("release")
    await stage.start()
    await stage.check()
    assert [start.attempt for start in stage.ledger.events(Kind.STARTED, slow)] == [1, 1]


@ordered_or_not
@scenario(*REAL, soak=["rabbitmq"])
async def test_sigterm_under_traffic_settles_what_finished_and_returns_the_rest(stage, ordered):
    await stage.open(ordered=ordered, dependency={"max_concurrency": 20})
    worker = await stage.start()
    async with stage.traffic(lambda: keyed(100, takes=0.02)):
        await stage.progress(500)
        assert await stage.terminate(worker) < stage.settings.grace
    outcomes = stage.account.update().outcomes[worker.pid]
    assert outcomes[Kind.FINISHED] == len(stage.ledger.events(Kind.STARTED))
    await stage.send(keyed(100))
    await stage.start()
    await stage.check()
    assert stage.account.repeats == 0


@ordered_or_not
@scenario(*REAL, soak=["rabbitmq"])
async def test_a_delayed_retry_survives_a_kill(stage, ordered):
    # Longer than the next owner takes to arrive, or an early retry could not show.
    await stage.open(ordered=ordered, retry_wait=12)
    failing, _ = await stage.send([Script("key", act="fail"), Script("key")])
    worker = await stage.start()
    (failure,) = await stage.until(lambda: stage.ledger.events(Kind.FAILED), "the failure")
    await stage.running_for(worker, 2)
    stage.kill(worker)
    await stage.start()
    await stage.check()
    _, retry = stage.ledger.events(Kind.STARTED, failing)
    assert retry.attempt == 2
    assert retry.time - failure.time >= 11.99


@ordered_or_not
@scenario(*REAL, soak=["rabbitmq"])
async def test_a_message_that_kills_its_process_is_parked_alone_within_five_deaths(stage, ordered):
    await stage.open(ordered=ordered)
    good = keyed(500, takes=0.005)
    killer = (await stage.send([*good, Script("k7", act="exit"), *good]))[500]
    deaths = 0
    while True:
        worker = await stage.start(wait=False)
        draining = asyncio.create_task(stage.drain())
        await stage.until(lambda: draining.done() or worker.exit_code, "a death, or the end", 150)  # noqa: B023
        if worker.exit_code is None:
            break
        draining.cancel()
        worker.ending, deaths = True, deaths + 1
        assert deaths <= 5
    await stage.check()
    assert list(stage.parked) == [killer]
