"""Priorities, and what each level does to them."""

import asyncio
from collections import Counter

import pytest
from tenacity import wait_fixed

from tidegate import App, Context, Level, Retry
from tidegate.testing import Harness

from .tools import bodies, now, reasons, until


def sources(harness):
    return Counter(message.source for message in harness.handled)


async def test_higher_priorities_go_first_and_lower_ones_do_not_starve(app):
    db = app.dependency("db", max_concurrency=4, adaptive=False)
    for priority in ("high", "default"):

        @app.handler(priority, priority=priority, uses=db)
        async def handle(body: bytes):
            await asyncio.sleep(0.01)

    async with Harness(app) as harness:
        for _ in range(3000):
            harness.put("default", b"x")
            harness.put("high", b"x")
        await harness.advance(5)
        counts = sources(harness)
        assert 0.03 < counts["default"] / counts["high"] < 0.1


async def test_urgent_work_does_not_wait_for_running_background_work(app):
    db, waits = app.dependency("db", max_concurrency=20, adaptive=False), []

    @app.handler("backlog", priority="background", uses=db)
    async def backlog(body: bytes):
        await asyncio.sleep(2)

    @app.handler("payments", priority="urgent", uses=db)
    async def payment(sent: float):
        waits.append(now() - sent)

    async with Harness(app) as harness:
        for _ in range(1000):
            harness.put("backlog", b"x")
        for _ in range(30):
            await harness.advance(0.77)
            harness.put("payments", now())
        assert max(waits[5:]) < 0.01
        assert sources(harness)["backlog"] > 0.85 * 20 * 11


@pytest.mark.parametrize("order", [("high", "background"), ("background", "high")])
async def test_a_queue_raises_the_level_only_of_lower_priorities_on_its_dependency(app, order):
    db, levels = app.dependency("db", max_concurrency=2, adaptive=False), {}

    async def handle(body: bytes, ctx: Context):
        levels[ctx.message.source] = max(ctx.level, levels.get(ctx.message.source, Level.NORMAL))
        await asyncio.sleep(0.2)

    for priority in order:
        app.handler([f"idle-{priority}", priority], name=priority, priority=priority, uses=db)(handle)
    app.handler("apart", priority="background", max_concurrency=1)(handle)
    async with Harness(app) as harness:
        for source in ["high", "background", "apart"] * 200:
            harness.put(source, b"x")
        await harness.advance(4.5)
    assert levels == {"high": Level.NORMAL, "background": Level.ELEVATED, "apart": Level.NORMAL}


async def test_a_slow_dependency_pauses_background_work_until_it_heals(app):
    db, delay = app.dependency("db", max_concurrency=20), 0.02

    async def query(body: bytes):
        await asyncio.sleep(delay)

    app.handler("reports", priority="background", uses=db)(query)
    app.handler("payments", priority="urgent", uses=db)(query)

    @app.handler("mail", priority="background")
    async def mail(body: bytes): ...

    async def traffic(seconds):
        before = sources(harness)
        for _ in range(seconds * 10):
            harness.put("payments", b"x")
            harness.put("mail", b"x")
            await harness.advance(0.1)
        return sources(harness) - before

    async with Harness(app) as harness:
        for _ in range(40_000):
            harness.put("reports", b"x")
        await traffic(5)
        window = harness.engine.intakes["reports"].window
        assert (db.level, window.size > 100) == (Level.NORMAL, True)
        delay = 0.2
        await traffic(8)
        during = await traffic(5)
        assert (db.level >= Level.DEGRADED, window.size, during["reports"]) == (True, 0, 0)
        assert min(during["payments"], during["mail"]) >= 48
        delay = 0.02
        await traffic(15)
        assert (await traffic(1))["reports"] > 500
        assert db.level == Level.NORMAL


async def test_the_policy_is_replaceable_cell_by_cell():
    app = App("memory://", group="g", policy={"Elevated": {"optional": "pause", "features": False}})
    by_table, by_level = app.feature("a"), app.feature("b", off_at="severe")

    for priority in ("background", "optional"):

        @app.handler(priority, priority=priority)
        async def handle(body: bytes, ctx: Context):
            assert (ctx.level, by_table.enabled, by_level.enabled) in [(1, False, True), (0, True, True)]

    async with Harness(app) as harness:
        harness.force_level("elevated")
        await harness.send("background", b"x")
        await harness.send("optional", b"x")
        assert sources(harness) == {"background": 1}
        harness.force_level(None)
        await harness.idle()
        assert sources(harness) == {"background": 1, "optional": 1}


async def test_a_users_signal_moves_the_level_and_a_lone_handler_keeps_going(app):
    db, load = app.dependency("db"), 0.0
    app.signal("pool", lambda: load, dependency=db, degraded=0.9)

    @app.handler("in", priority="background", uses=db)
    async def handle(body: bytes): ...

    async with Harness(app) as harness:
        load = 0.95
        await until(lambda: db.level == Level.DEGRADED, 2)
        await harness.send("in", b"x")
        assert len(harness.handled) == 1
        load = 0.1
        await until(lambda: db.level == Level.NORMAL, 10)


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("options", [{}, {"cost": "header:rows", "max_cost": 50}])
async def test_costly_messages_wait_out_an_overload_and_return_unaided(app, keyed, options):
    big = b"x" * 100_000

    @app.handler("in", **options)
    async def handle(body: bytes): ...

    async with Harness(app) as harness:
        for n in range(5):
            await harness.send("in", b"cheap", key=n if keyed else None)
        harness.force_level("degraded")
        await harness.send("in", big, key="k" if keyed else None, headers={"rows": 51})
        await harness.send("in", b"after", key="k" if keyed else None)
        await harness.send("in", b"other")
        await harness.restart(crash=True)
        await harness.advance(10)
        assert bodies(harness.handled)[5:] == ([b"other"] if keyed else [b"after", b"other"])
        assert reasons(harness.parked) == ([] if keyed else ["costly"])
        harness.force_level(None)
        await until(lambda: len(harness.handled) == 8, 3)


async def test_retries_keep_to_their_budget_while_fresh_work_waits(app):
    starts = []

    @app.handler("in", max_concurrency=5, retry=Retry(wait=wait_fixed(0.1)))
    async def handle(n: int, ctx: Context):
        starts.append(ctx.attempt)
        await asyncio.sleep(0.01)
        if n % 2 and ctx.attempt < 3:
            raise OSError

    async with Harness(app) as harness:
        for n in range(2000):
            harness.put("in", n)
        await until(lambda: len(harness.handled) == 2000, 30)
    assert 0.15 < sum(attempt > 1 for attempt in starts[500:2000]) / 1500 <= 0.21


@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_signal_is_read_again_after_a_read_that_hung_or_was_cancelled(app, cancelled, caplog):
    answers = [asyncio.Future()]
    if cancelled:
        answers[0].cancel()
    app.signal("pool", lambda: answers.pop() if answers else 1, degraded=0.9)

    @app.handler("in")
    async def handle(body: bytes): ...

    async with Harness(app):
        await until(lambda: app.level == Level.DEGRADED, 35)
    assert caplog.text.count("Signal 'pool' cannot be read") == 1


async def test_a_signal_may_fail_quietly_while_lifespans_open_and_close(app, caplog):
    pools = []
    app.signal("pool", lambda: pools[0], degraded=0.9)

    @app.lifespan
    async def pool():
        await asyncio.sleep(3)
        pools.append(1)
        await until(lambda: app.level == Level.DEGRADED, 10)
        yield
        pools.clear()
        await asyncio.sleep(3)

    @app.handler("in")
    async def handle(body: bytes): ...

    async with Harness(app):
        pass
    assert "cannot be read" not in caplog.text


@pytest.mark.parametrize(("opening", "running"), [(3, 2), (40, 0)])
async def test_a_signal_that_keeps_failing_is_logged_once(app, opening, running, caplog):
    app.signal("pool", lambda: 1 / 0, degraded=0.9)

    @app.lifespan
    async def pool():
        await asyncio.sleep(opening)
        yield

    @app.handler("in")
    async def handle(body: bytes): ...

    async with Harness(app) as harness:
        await harness.advance(running)
    assert caplog.text.count("Signal 'pool' cannot be read") == 1
