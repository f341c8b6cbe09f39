"""RabbitMQ's own ways of losing or holding up messages."""

import asyncio

import pytest

from . import faults
from .ledger import Kind
from .scenario import cases, ordered_or_not, scenario
from .script import Script, keyed

# The scenarios play together, and several start brokers of their own.


@scenario("rabbitmq", "quorum", own_broker={}, soak=["quorum"])
async def test_a_lost_connection_or_broker_costs_no_capacity_and_ends_no_pause(stage):
    await stage.open(proxied=True, dependency={"max_concurrency": 10, "adaptive": False})
    worker = await stage.start()

    async def cut():
        worker.proxy.cut()

    async def run_ten():
        stage.switch("release", False)
        sent = await stage.send(keyed(10, act="hang") + keyed(20))
        await stage.started(*sent[:10])
        return sent

    async def reconnecting(fault):
        before = worker.output().count("clear of disconnected")
        with stage.disturbing(worker):
            await fault()
            await stage.until(lambda: worker.output().count("clear of disconnected") > before, "a connection")

    both = cut, lambda: faults.restart_broker(stage)
    for fault in both:
        sent = await run_ten()
        await reconnecting(fault)
        stage.switch("release")
        await stage.finished(sent)

    await stage.pause()
    waiting = await stage.send(keyed(20))
    for fault in both:
        await reconnecting(fault)
    await stage.running_for(worker, 1)
    assert stage.outstanding() == list(waiting)
    stage.switch("pause", False)
    # Earlier ones whose acks the faults took run again first, and must not hang.
    await stage.finished(waiting)
    await run_ten()
    stage.switch("release")
    await stage.check()


@ordered_or_not
@scenario("quorum")
async def test_thirty_deferrals_and_thirty_pauses_stay_under_the_delivery_limit(stage, ordered):
    await stage.open(ordered=ordered, dependency={"max_concurrency": 2})
    worker = await stage.start()
    await stage.finished(await stage.send([Script("key", act="defer", times=30, wait=0.05)]))
    await stage.send(keyed(300, keys=10, act="hang"))
    for _ in range(30):
        await stage.pause()
        stage.switch("pause", False)
        await stage.until(lambda: not worker.status.paused, "the end of the pause")
    stage.switch("release")
    await stage.check()


@cases(
    pytest.param((True, "terminate"), id="ordered-terminate", marks=pytest.mark.soak),
    pytest.param((False, "terminate"), id="unordered-terminate", marks=pytest.mark.soak),
    pytest.param((True, "cut"), id="ordered-cut"),
    pytest.param((False, "cut"), id="unordered-cut"),
)
@scenario("quorum")
async def test_thirty_restarts_stay_under_the_delivery_limit(stage, case):
    ordered, ending = case
    await stage.open(ordered=ordered, proxied=True, settings={"grace": 0})
    await stage.send(keyed(30, keys=3, act="hang"))
    worker = await stage.start()
    for _ in range(30):
        await stage.until(lambda: worker.status.held >= 30, "the worker to hold them all")  # noqa: B023
        if ending == "cut":
            with stage.disturbing(worker):
                worker.proxy.refuse()
                await stage.until(lambda: not worker.status.held, "the worker to let go")  # noqa: B023
                worker.proxy.heal()
            continue
        # Only a cut, between a copy and its ack, may leave both.
        assert worker.status.held == 30
        await stage.terminate(worker)
        worker = await stage.start()
    stage.switch("release")
    await stage.check()


@scenario("quorum", own_broker={"consumer_timeout": 5000})
async def test_delays_pauses_and_held_keys_outlast_the_consumer_timeout(stage):
    # The broker looks for timeouts once a minute otherwise.
    await asyncio.to_thread(stage.server.evaluate, "application:set_env(rabbit, channel_tick_interval, 500)")
    await stage.open(options={"consumer_timeout": 5})
    worker = await stage.start()
    held = [Script("held", act="defer", wait=15), Script("held"), Script(act="defer", wait=15)]
    await stage.send(held)
    await stage.finished(await stage.send(keyed(10)))
    await stage.pause()
    await stage.send(keyed(10))
    await stage.running_for(worker, 7)
    stage.switch("pause", False)
    await stage.check()
    assert "timed out" not in stage.server.log.read_text()
    assert stage.account.repeats == 0
    deferral, (_, again) = stage.ledger.events(Kind.DEFERRED, 0)[0], stage.ledger.events(Kind.STARTED, 0)
    assert again.time - deferral.time >= 14.99


@ordered_or_not
@scenario("quorum", own_broker={}, soak=["quorum-unordered"])
async def test_under_a_memory_alarm_good_messages_are_acked_and_failed_ones_wait(stage, ordered):
    await stage.open(ordered=ordered, settings={"buffer_messages": 100})
    worker = await stage.start()
    await stage.pause()
    odd = [Script("fails", act="fail"), Script("rejected", act="reject")]
    sent = await stage.send([*odd, *keyed(1000)])
    async with faults.alarmed(stage.server):
        stage.switch("pause", False)
        # Ten times the prefetch, so the broker has had their acks.
        await stage.finished(sent[2:])
        await stage.until(lambda: worker.status.blocked and worker.status.held, "the failed ones to wait")
    await stage.check()
    assert stage.account.repeats == 0
