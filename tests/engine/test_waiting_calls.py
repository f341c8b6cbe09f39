"""Handlers that wait to make their call while something else happens to them."""

import asyncio
import threading
import time
from collections import Counter
from contextlib import suppress
from random import Random

import pytest

from tests.operations.support import numbered, virtual
from tests.rigs import eventually
from tidegate import App
from tidegate.testing import Harness

from .test_late_calls import Pool, fill
from .tools import now, reasons, until


async def hold(dependency, seconds):
    async with dependency.call(wait=None):
        await asyncio.sleep(seconds)


async def call(dependency):
    async with dependency.call():
        await asyncio.sleep(0.01)


def waiting(bulkhead):
    """How many hold a permit and are not in a call."""
    return bulkhead.in_flight - bulkhead.door.inside


async def test_batches_that_make_no_call_do_not_leave_the_dependency_idle(app):
    db, pool, random = app.dependency("db"), Pool(), Random(0)

    @app.handler("a", uses=db, batch_size=4)
    async def handle(bodies: list[bytes]):
        if random.random() < 0.75:
            await asyncio.sleep(random.uniform(0.2, 0.8))
        else:
            async with db.call():
                await pool.call()

    async with Harness(app) as harness:
        fill(harness, "a", 44_000)
        rate, latency = await pool.measure()
    assert rate >= 90
    assert latency <= 0.2


@pytest.mark.parametrize(("after", "timeouts"), [(2.5, False), (3.5, True)])
async def test_the_wait_for_a_first_call_is_not_part_of_the_handlers_time(app, after, timeouts):
    db, stalled, waits, ended = app.dependency("db"), asyncio.Event(), [], []

    @app.handler("a", uses=db, timeout=4)
    async def handle(body: bytes):
        await asyncio.sleep(1)
        arrived = now()
        async with db.call():
            waited = now() - arrived
            await asyncio.sleep(0.3 if stalled.is_set() else 0.01)
        if waited > 0.7:
            waits.append(waited)
            await asyncio.sleep(after)
            ended.append(waited)

    async with Harness(app) as harness:
        fill(harness, "a", 5000)
        await asyncio.sleep(4)
        stalled.set()
        await asyncio.sleep(12)
        await until(lambda: len(waits) > 20, 1)
        assert (bool(harness.deferred), bool(ended)) == (timeouts, not timeouts)


@pytest.mark.parametrize("nested", [False, True])
async def test_a_further_call_is_refused_before_its_wait_becomes_a_timeout(app, nested):
    db = app.dependency("db", timeout=2 if nested else None)
    maps = app.dependency("maps", max_concurrency=1)

    @app.handler("a", uses=db, timeout=300 if nested else 2)
    async def handle(body: bytes):
        async with db.call():
            if nested:
                await call(maps)
        await call(maps)

    async with Harness(app) as harness:
        harness.put("a", b"x")
        await hold(maps, 2.5)
        await until(lambda: not harness.pending("a"), 10)
        assert set(reasons(harness.deferred)) == {"refused"}


async def test_a_task_that_outlives_a_block_is_not_hurried_by_its_timeout(app):
    db, maps = app.dependency("db", timeout=2), app.dependency("maps", max_concurrency=1)

    @app.handler("a", uses=db, timeout=300)
    async def handle(body: bytes):
        async with db.call():
            task = asyncio.create_task(call(maps))
        await task

    async with Harness(app) as harness:
        harness.put("a", b"x")
        await hold(maps, 3)
        await harness.idle()
        assert (len(harness.handled), harness.deferred) == (1, [])


@virtual
async def test_an_order_that_lowers_the_rate_does_not_store_up_a_burst(rig):
    source, pool, random, began = await rig.source(), Pool(), Random(0), []
    await rig.produce(source, numbered(3000))
    app, flowing = App(rig.broker(), group=rig.group, grace=0.1), asyncio.Event()
    db = app.dependency("db")
    flowing.set()

    @app.handler(source, uses=db)
    async def handle(body: bytes):
        await asyncio.sleep(random.uniform(0.5, 1.5))
        async with db.call():
            began.append(now())
            await flowing.wait()
            await pool.call()

    async with app.running():
        await asyncio.sleep(15)
        flowing.clear()
        await asyncio.sleep(0.3)
        await app.limit("db", rate="1/s")
        flowing.set()
        began.clear()
        await asyncio.sleep(15)
    assert len(began) > 80
    assert max(Counter(map(int, began)).values()) <= 20


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("crash", [False, True])
async def test_a_thread_that_waits_makes_no_call_once_its_message_is_given_back(crash, batch_size):
    app = App("memory://", group="test", grace=0.01)
    db, flowing, calls, coming, swallowed = app.dependency("db"), threading.Event(), [], [], []
    flowing.set()

    def handle(body):
        coming.append(None)
        time.sleep(0.1)
        coming.pop()
        with suppress(Exception):
            with db.call():
                calls.append(None)
                time.sleep(0.02)
                flowing.wait(30)
            return
        swallowed.append(None)

    handle.__annotations__["body"] = list[bytes] if batch_size else bytes
    app.handler("a", uses=db, batch_size=batch_size)(handle)

    async with Harness(app, virtual=False) as harness:
        fill(harness, "a", 5000)
        bulkhead = harness.engine.governor.bulkheads["db"]
        await eventually(lambda: waiting(bulkhead) > 2 * bulkhead.door.limit, "the extra permits")
        flowing.clear()
        await asyncio.sleep(0.5)
        await eventually(lambda: waiting(bulkhead) and not coming, "threads that wait")
        if crash:
            await harness.engine.intakes["a"].revoke(0)
    calls.clear()
    flowing.set()
    await eventually(lambda: not bulkhead.in_flight, "the permits")
    assert (calls, swallowed, bulkhead.door.inside, harness.errors) == ([], [], 0, [])


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("stop", [False, True])
async def test_a_thread_whose_message_was_given_back_makes_no_call_but_to_clean_up(stop, wrapped):
    app = App("memory://", group="test", grace=0.01)
    db, flowing, steps = app.dependency("db"), threading.Event(), []

    @app.handler("a", uses=db)
    def handle(body: bytes):
        steps.append("began")
        flowing.wait(30)
        with suppress(asyncio.CancelledError), db.call():
            steps.append("charged")
        try:
            with db.call():
                steps.append("charged")
        finally:
            with db.call():
                steps.append("cleaned up")

    if wrapped:

        @app.middleware
        async def wrap(ctx, call_next):
            await call_next()

    async def release():
        flowing.set()
        await eventually(lambda: "cleaned up" in steps, "the clean-up")

    @app.lifespan
    async def resources():
        yield
        await release()

    async with Harness(app, virtual=False) as harness:
        fill(harness, "a", 1)
        await eventually(lambda: steps, "the handler")
        bulkhead = harness.engine.governor.bulkheads["db"]
        if not stop:
            await harness.engine.intakes["a"].revoke(0)
            await release()
            await eventually(lambda: not bulkhead.in_flight and not bulkhead.door.inside, "the permits")
    assert steps == ["began", "cleaned up"]


@pytest.mark.parametrize("threaded", [False, True])
async def test_a_task_that_outlives_its_handler_is_no_part_of_a_later_message(app, threaded):
    db, loop = app.dependency("db", adaptive=False), asyncio.get_running_loop()
    later, done, tasks, permits = threading.Event(), threading.Event(), [], []

    async def outlive():
        await eventually(later.is_set, "the later message")
        with suppress(OSError):
            async with db.call():
                permits.append(harness.engine.governor.bulkheads["db"].in_flight)
                raise OSError
        permits.append(harness.engine.governor.bulkheads["db"].in_flight)
        done.set()

    def in_thread(n: int):
        if n == 0:
            tasks.append(asyncio.run_coroutine_threadsafe(outlive(), loop))
        else:
            later.set()
            done.wait(30)

    async def on_loop(n: int):
        if n == 0:
            tasks.append(asyncio.create_task(outlive()))
        else:
            later.set()
            await eventually(done.is_set, "the call")

    app.handler("a", uses=db, max_concurrency=1)(in_thread if threaded else on_loop)
    async with Harness(app, virtual=False) as harness:
        harness.put("a", 0)
        harness.put("a", 1)
        await eventually(lambda: len(harness.handled) == 2, "both messages")
        (route,) = harness.engine.routes
        assert (permits, route.whole_call.name) == ([2, 1], "db")
