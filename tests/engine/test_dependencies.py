"""Permits, rates and `call()` blocks."""

import asyncio
import bisect
from contextlib import aclosing
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidegate import App, Context, Defer, Overloaded, Park, Refused, TidegateError
from tidegate.testing import Harness

from .tools import Gauge, now, reasons, run_virtually, until


async def test_handlers_share_a_limit_and_a_full_one_blocks_nobody_else(app):
    db, gauge = app.dependency("db", max_concurrency=3, adaptive=False), Gauge()

    @app.handler(["a", "b"], uses="db")
    async def slow(body: bytes):
        with gauge:
            await asyncio.sleep(1.5)

    @app.handler("c")
    async def quick(body: bytes): ...

    async with Harness(app) as harness:
        for source in "abc" * 100:
            harness.put(source, b"x")
        await harness.advance(1)
        assert len(harness.handled) == 100
        await harness.idle()
        assert (gauge.peak, len(harness.handled), str(db.level)) == (3, 300, "NORMAL")


@pytest.mark.parametrize("rate", [0.5, 20, 500])
async def test_a_rate_holds_in_every_window(app, rate):
    starts = []

    @app.handler("in", uses=app.dependency("api", rate=rate))
    async def handle(body: bytes):
        starts.append(now())

    async with Harness(app) as harness:
        for _ in range(int(rate * 40)):
            harness.put("in", b"x")
        await harness.advance(30)
    windows = [bisect.bisect_left(starts, at + 10) - n for n, at in enumerate(starts) if at + 10 < starts[-1]]
    assert 9 * rate - 1 <= min(windows) <= max(windows) <= 10.1 * rate + 1


async def test_several_calls_from_one_handler_stay_within_the_limit(app):
    db, gauge = app.dependency("db", max_concurrency=2, adaptive=False), Gauge()

    async def query():
        async with db.call():
            with gauge:
                await asyncio.sleep(0.1)

    @app.handler("in", uses=db)
    async def handle(body: bytes):
        await query()
        await asyncio.gather(query(), query())

    async with Harness(app) as harness:
        for _ in range(30):
            harness.put("in", b"x")
        await harness.idle()
        assert (gauge.peak, len(harness.handled), harness.deferred) == (2, 30, [])
        assert harness.engine.governor.bulkheads["db"].in_flight == 0


async def test_a_refused_call_defers_the_message_uncharged(app):
    db = app.dependency("db", max_concurrency=1, adaptive=False)

    @app.handler("in")
    async def handle(body: bytes):
        async with db.call():
            pass

    async with Harness(app) as harness:
        async with db.call():
            await harness.send("in", b"x")
        await until(lambda: harness.handled, 3)
        assert [outcome[1:3] for outcome in harness.deferred] == [("refused", 0)]


async def test_a_dependencys_timeout_covers_only_its_call(app):
    db = app.dependency("db", timeout="1s")

    @app.handler("in", uses=db)
    async def handle(body: bytes, ctx: Context):
        async with db.call():
            await asyncio.sleep(5 if ctx.attempt == 1 else 0.5)
        await asyncio.sleep(5)

    async with Harness(app) as harness:
        harness.put("in", b"x")
        await until(lambda: harness.handled, 10)
        assert reasons(harness.deferred) == ["timeout"]


@pytest.mark.parametrize("inside", [True, False])
async def test_only_a_failure_inside_a_call_counts_against_the_dependency(app, inside):
    db = app.dependency("db")

    @app.handler("broken", uses=db)
    async def broken(body: bytes):
        async with db.call():
            if inside:
                raise OSError
        raise KeyError

    async with Harness(app) as harness:
        for n in range(100):
            harness.put("broken", n)
        await harness.advance(5)
        opened = {name for name, one in harness.engine.governor.bulkheads.items() if one.breaker.is_open}
        assert opened == {"db" if inside else "handler:broken"}


async def test_a_thread_marks_its_calls_with_a_plain_with(app):
    db = app.dependency("db", max_concurrency=1, adaptive=False)

    @app.handler("in", uses=db)
    def handle(body: bytes):
        for _ in range(2):
            with db.call(), db.call():
                assert app.engine.governor.bulkheads["db"].in_flight == 1

    async with Harness(app) as harness:
        await harness.send("in", b"x")
        assert len(harness.handled) == 1
        with pytest.raises(TidegateError, match="async with"), db.call():
            pass


@pytest.mark.looptime
async def test_callers_with_no_broker_are_served_by_priority():
    db, served = App().dependency("db", max_concurrency=1, adaptive=False), []

    async def call(priority, **options):
        async with db.call(priority=priority, **options):
            served.append(priority)
            await asyncio.sleep(1)

    *_, refusal = await asyncio.gather(
        *map(call, ["default", "optional", "high", "urgent"]),
        call("background", wait=2),
        return_exceptions=True,
    )
    assert served == ["default", "urgent", "high", "optional"]
    assert isinstance(refusal, Refused)


@given(st.lists(st.tuples(st.sampled_from(["start", "cancel", "finish", "turn", "tick"]), st.integers(0, 9))))
def test_permits_survive_cancellation_at_any_phase(steps):
    async def scenario():
        app = App()
        db, gauge = app.dependency("db", max_concurrency=2, adaptive=False, timeout="1h"), Gauge()
        callers = []

        async def call(finish):
            async with db.call(wait=0.25):
                with gauge:
                    await finish.wait()

        for step, number in steps:
            if step == "start":
                finish = asyncio.Event()
                callers.append((asyncio.create_task(call(finish)), finish))
            elif step in ("turn", "tick"):
                await asyncio.sleep(0.1 if step == "tick" else 0)
            elif callers:
                task, finish = callers[number % len(callers)]
                (task.cancel if step == "cancel" else finish.set)()
        for _, finish in callers:
            finish.set()
        ends = await asyncio.gather(*(task for task, _ in callers), return_exceptions=True)
        assert all(isinstance(end, asyncio.CancelledError | Refused | None) for end in ends)
        assert gauge.peak <= 2
        assert app.governor().bulkheads["db"].in_flight == 0

    run_virtually(scenario())


async def test_a_handler_with_two_dependencies_takes_turns_with_one_that_shares_the_full_one(app):
    db, api = app.dependency("db", max_concurrency=10, adaptive=False), app.dependency("api")
    random, handled = Random(0), []

    async def query(source):
        await asyncio.sleep(random.uniform(0.05, 0.15))
        handled.append(source)

    @app.handler("one", uses=db)
    async def one(body: bytes):
        await query("one")

    @app.handler("two", uses=[db, api])
    async def two(body: bytes):
        await query("two")

    async with Harness(app) as harness:
        for source in ["one", "two"] * 600:
            harness.put(source, b"x")
        await harness.idle()
    assert 250 < handled[:600].count("one") < 350


async def test_a_marked_call_does_not_cost_a_new_task(app):
    db, tasks = app.dependency("db", max_concurrency=2), set()

    @app.handler("a", uses=db)
    async def handle(body: bytes):
        async with db.call():
            tasks.add(asyncio.current_task())

    async with Harness(app) as harness:
        for _ in range(200):
            harness.put("a", b"x")
        await until(lambda: len(harness.handled) == 200, 5)
    assert len(tasks) < 20


@pytest.mark.parametrize("outcome", [Park, Defer, Overloaded])
async def test_an_outcome_from_a_task_group_inside_a_call_is_no_failure(app, outcome):
    api = app.dependency("api")

    async def request():
        await asyncio.sleep(0.01)
        raise outcome

    @app.handler("in", uses=api)
    async def handle(body: bytes):
        async with api.call(), asyncio.TaskGroup() as group:
            group.create_task(request())

    async with Harness(app) as harness:
        for _ in range(100):
            harness.put("in", b"")
        await harness.advance(0.9)
        bulkhead = harness.engine.governor.bulkheads["api"]
        assert not bulkhead.breaker.doubting
        assert (bulkhead.limit < 10) == (outcome is Overloaded)


async def test_a_generator_that_is_closed_inside_a_call_is_no_failure(app):
    db = app.dependency("db")

    async def rows():
        async with db.call():
            await asyncio.sleep(0.01)
            yield "first"
            yield "second"

    @app.handler("in", uses=db)
    async def handle(body: bytes):
        async with aclosing(rows()) as found:
            await anext(found)

    async with Harness(app) as harness:
        for n in range(200):
            harness.put("in", n)
        await until(lambda: len(harness.handled) == 200, 2)
        assert not harness.engine.governor.bulkheads["db"].breaker.doubting
