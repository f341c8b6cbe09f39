"""Plain `def` handlers with no middleware, which run without a task."""

import asyncio
import contextvars
import gc
import math
import threading
import time
import weakref
from collections import Counter
from contextlib import asynccontextmanager

import pytest
from tenacity import wait_fixed

from tidegate import App, Context, Overloaded, Park, Retry
from tidegate.history import History
from tidegate.testing import Harness

from .tools import Gauge, Order, reasons, until

SOON = Retry(wait=wait_fixed(0.01))


@asynccontextmanager
async def bare(app):
    async with Harness(app, virtual=False) as harness:
        engine = harness.engine
        assert any(route.bind for route in engine.routes)
        yield harness
        assert not any(one.in_flight for one in engine.governor.bulkheads.values()) or engine.workers.jobs()


async def drained(harness, source="in"):
    await until(lambda: harness.pending(source) == 0, 20)


def fill(harness, count, source="in", keys=0):
    for number in range(count):
        harness.put(source, number, key=number % keys if keys else None)


async def test_calls_that_block_run_side_by_side_without_a_task_each(app):
    gauge, release = Gauge(), threading.Event()

    @app.handler("in", uses=app.dependency("db", max_concurrency=50, adaptive=False))
    def handle(body: bytes):
        with gauge:
            release.wait(20)

    async with bare(app) as harness:
        before = len(asyncio.all_tasks())
        fill(harness, 200)
        await until(lambda: gauge.inside == 50, 20)
        assert len(asyncio.all_tasks()) - before < 10
        release.set()
        await drained(harness)
    assert gauge.peak == 50


@pytest.mark.looptime
async def test_a_virtual_clock_waits_for_the_thread(app):
    @app.handler("in", timeout="1m")
    def handle(body: bytes):
        time.sleep(0.02)

    async with bare(app) as harness:
        fill(harness, 5)
        await drained(harness)
        assert not harness.deferred


async def test_keys_stay_in_order_through_retries(app):
    order, attempts = Order(), Counter()

    @app.handler("in", retry=SOON)
    def handle(number: int, ctx: Context):
        with order.running(number % 50, number):
            attempts[ctx.attempt] += 1
            if number % 97 == 0 and ctx.attempt == 1:
                raise ValueError

    async with bare(app) as harness:
        fill(harness, 2000, keys=50)
        await drained(harness)
        retries = harness.engine.routes[0].unfinished
    order.check(2000)
    assert attempts == {1: 2000, 2: 21}
    assert retries == 21


async def test_a_message_with_a_history_is_left_to_a_worker(app, monkeypatch):
    refunded = set()

    @app.handler("in", max_concurrency=1)
    def handle(body: bytes): ...

    async with bare(app) as harness:
        (route,) = harness.engine.routes
        admit = route.holding.admit

        def admit_with_histories(jobs):
            admit(jobs)
            for job in jobs[1::2]:
                job.history = History(attempts=1)

        monkeypatch.setattr(route.holding, "admit", admit_with_histories)
        monkeypatch.setattr(route.blame, "refunded", lambda job, history: refunded.add(job) or history)
        fill(harness, 10)
        await drained(harness)
    assert len(refunded) == 5


@pytest.mark.parametrize(
    ("body", "error", "parked", "deferred"),
    [
        (b"1", Park("no"), ["rejected"], []),
        (b"x", None, ["invalid"], []),
        (b"1", StopIteration(), [], ["error"]),
        (b"1", SystemExit(), [], ["error"]),
        (b"1", asyncio.CancelledError(), [], ["error"]),
    ],
)
async def test_outcomes(app, body, error, parked, deferred):
    @app.handler("in", retry=Retry(wait=wait_fixed(60)))
    def handle(number: int):
        raise error

    async with bare(app) as harness:
        harness.put("in", body)
        await until(lambda: harness.parked or harness.deferred, 20)
        assert (reasons(harness.parked), reasons(harness.deferred)) == (parked, deferred)


async def test_a_timed_out_thread_keeps_its_key_and_its_error_is_a_timeout(app):
    order, release = Order(), threading.Event()

    @app.handler("in", timeout="200ms", retry=SOON)
    def handle(number: int):
        with order.running("k", number):
            if not release.is_set():
                release.wait(20)
                raise ValueError

    async with bare(app) as harness:
        fill(harness, 2, keys=1)
        await until(lambda: any(runner.timed_out for runner in harness.engine.workers._all), 20)
        assert not order.finished
        release.set()
        await drained(harness)
        assert reasons(harness.deferred) == ["timeout"]
    order.check(2)


async def test_a_block_still_times_out_after_one_nested_in_it(app):
    api, db, release = app.dependency("api", timeout="200ms"), app.dependency("db"), threading.Event()

    @app.handler("in", uses=[api, db], retry=SOON)
    def handle(number: int):
        with api.call():
            with db.call():
                pass
            release.wait(20)

    async with bare(app) as harness:
        fill(harness, 1)
        bulkheads = harness.engine.governor.bulkheads
        await until(lambda: bulkheads["api"].breaker.failures, 5)
        assert not bulkheads["db"].breaker.failures
        release.set()
        await drained(harness)


async def test_an_awaitable_result_is_awaited_under_the_timeout(app):
    done = []

    async def work(number, attempt):
        await asyncio.sleep(60 if (number, attempt) == (0, 1) else 0)
        done.append(number)

    @app.handler("in", timeout="300ms", retry=SOON)
    def handle(number: int, ctx: Context):
        return work(number, ctx.attempt)

    async with bare(app) as harness:
        fill(harness, 3, keys=1)
        await drained(harness)
        assert reasons(harness.deferred) == ["timeout"]
    assert done == [0, 1, 2]


async def test_context_variables_are_inherited_and_do_not_reach_the_next_message(app):
    user, seen = contextvars.ContextVar("user"), []
    user.set("app")

    @app.handler("in", max_concurrency=1)
    def handle(body: str):
        seen.append(user.get())
        user.set(body)

    async with bare(app) as harness:
        fill(harness, 3)
        await drained(harness)
    assert seen == ["app"] * 3


async def test_call_blocks_use_the_permit_that_the_message_started_with(app):
    db, seen = app.dependency("db", max_concurrency=1, adaptive=False), set()

    @app.handler("in", uses=db, max_concurrency=1)
    def handle(number: int):
        for _ in range(number % 3):
            with db.call(wait="1s"):
                seen.add(app.engine.governor.bulkheads["db"].in_flight)

    async with bare(app) as harness:
        fill(harness, 12)
        await drained(harness)
        assert not harness.deferred
    assert seen == {1}


@pytest.mark.parametrize("change", ["limit", "pause", "priority", "neighbour"])
async def test_permits_are_not_passed_on_once_things_have_changed(app, change):
    db, started, release = app.dependency("db", max_concurrency=4, adaptive=False), [], threading.Event()
    hold = threading.Event()

    @app.handler("in", uses=db)
    def handle(body: bytes):
        started.append("in")
        (hold if release.is_set() else release).wait(20)

    @app.handler("other", uses=db, priority="high" if change == "priority" else "default")
    async def other(body: bytes):
        started.append("other")

    async with bare(app) as harness:
        engine = harness.engine
        fill(harness, 20)
        await until(lambda: len(started) == 4, 20)
        if change == "limit":
            engine.governor.bulkheads["db"].ceiling = 2
        elif change == "pause":
            harness.force_level("critical")
        else:
            harness.put("other", b"")
        await harness.advance("300ms")
        release.set()
        await until(lambda: engine.routes[0].handled == 4, 20)
        await harness.advance("200ms")
        hold.set()
        if change in ("limit", "pause"):
            assert len(started) == (6 if change == "limit" else 4)
        else:
            assert "other" in started


async def test_push_back_pauses_the_next_message(app):
    calls = []

    @app.handler("in", uses=app.dependency("db", max_concurrency=1, adaptive=False))
    def handle(number: int):
        calls.append(number)
        if number == 1:
            raise Overloaded(retry_after=30)

    async with bare(app) as harness:
        fill(harness, 10)
        await until(lambda: harness.deferred, 20)
        await harness.advance("200ms")
    assert calls == [0, 1]


async def test_shutdown_gives_back_what_is_still_in_a_thread(caplog):
    app, inside, release = App("memory://", group="g", grace="50ms"), Gauge(), threading.Event()

    @app.handler("in")
    def handle(body: bytes):
        with inside:
            release.wait(20)

    async with bare(app) as harness:
        engine = harness.engine
        fill(harness, 1)
        await until(lambda: inside.inside, 20)
    assert not engine.workers.jobs()
    release.set()
    await until(lambda: not inside.inside, 20)
    await asyncio.sleep(0.05)
    assert (harness.pending("in"), engine.routes[0].handled, harness.deferred) == (1, 0, [])
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize("fails", [False, True])
async def test_a_body_is_let_go_without_a_collection(app, fails):
    class Body:
        pass

    seen = []

    @app.handler("in", decoder=lambda _: Body())
    def handle(body):
        seen.append(weakref.ref(body))
        if fails:
            raise Park

    async with bare(app) as harness:
        gc.disable()
        try:
            fill(harness, 1)
            await drained(harness)
            harness.errors.clear()
            await until(lambda: seen[0]() is None, 5)
        finally:
            gc.enable()


class Queued:
    """Keeps the threads from taking calls, as a busy CPU would, until the test serves them."""

    def __init__(self, harness, monkeypatch):
        self.threads = harness.engine.workers.threads
        self.calls = self.threads._calls
        self._patch = monkeypatch
        monkeypatch.setattr(self.threads, "submit", self.calls.append)

    async def serve(self):
        self._patch.undo()
        for _ in range(len(self.calls)):
            await asyncio.to_thread(self.threads._serve_one)


def wrapped(app):
    @app.middleware
    async def passing(ctx, call_next):
        await call_next()

    return Harness(app)


with_or_without_a_task = pytest.mark.parametrize("running", [bare, wrapped])


@pytest.mark.looptime
@with_or_without_a_task
async def test_a_call_that_waits_for_a_thread_does_not_start_while_the_lease_is_out(
    app, running, monkeypatch
):
    order = Order()

    @app.handler("in", timeout="5s")
    def handle(number: int):
        with order.running(number % 3, number):
            pass

    async with running(app) as harness:
        queued, (route,) = Queued(harness, monkeypatch), harness.engine.routes
        fill(harness, 9, keys=3)
        await until(lambda: len(queued.calls) == 3, 1)
        route.holding.assignment.lease = -math.inf
        await queued.serve()
        await harness.advance("20s")
        assert not order.finished
        route.holding.assignment.lease = math.inf
        await drained(harness)
        assert (harness.deferred, route.unfinished, route.own.in_flight) == ([], 0, 0)
    order.check(9)


@pytest.mark.looptime
@with_or_without_a_task
@pytest.mark.parametrize("within", [0, 30])
async def test_a_call_that_waits_for_a_thread_is_given_back_after_an_eviction(
    app, running, within, monkeypatch
):
    started = []

    @app.handler("in")
    def handle(number: int):
        started.append(number)

    async with running(app) as harness:
        queued, engine = Queued(harness, monkeypatch), harness.engine
        fill(harness, 3)
        await until(lambda: len(queued.calls) == 3, 1)
        engine.routes[0].holding.assignment.lease = -math.inf
        revoking = asyncio.create_task(engine.intakes["in"].revoke(within))
        await harness.advance("1s")
        await queued.serve()
        await until(lambda: revoking.done() and not engine.workers.jobs(), 1)
        assert (started, harness.deferred, engine.routes[0].own.in_flight) == ([], [], 0)
    assert harness.pending("in") == 3


@pytest.mark.looptime
async def test_the_wait_for_a_thread_is_latency_to_the_limit_and_no_cost_to_the_tenant(app, monkeypatch):
    latencies = []

    @app.handler("in", timeout="1m")
    def handle(body: bytes): ...

    async with bare(app) as harness:
        queued, (route,) = Queued(harness, monkeypatch), harness.engine.routes
        route.own.succeeded = lambda starts, times, *_: latencies.extend(times)
        fill(harness, 1)
        await harness.advance("10s")
        (job,) = harness.engine.workers.jobs()
        await queued.serve()
        await until(lambda: latencies, 5)
        assert latencies[0] > 9 > job.queue.cost
