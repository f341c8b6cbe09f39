"""Handlers and tenants whose calls to one dependency take very different times, or fail by themselves."""

import asyncio
import logging
from collections import Counter
from contextlib import nullcontext
from random import Random

import pytest

from tidegate import Overloaded
from tidegate.dependencies.mix import Mix
from tidegate.overload.levels import Level
from tidegate.scheduling.route import Route
from tidegate.testing import Harness

from .tools import now, until


class Neighbours:
    """A quiet party beside one with a backlog: two handlers of these priorities, or else two tenants."""

    def __init__(self, app, priorities, quiet, busy, **dependency):
        self.db = app.dependency("db", **dependency)
        self.waits, self.started, self.done = [], Counter(), Counter()
        self.sources = ["quiet", "busy"] if priorities else ["in", "in"]

        async def call(body):
            party, sent = body.split()
            self.started[party] += 1
            await (quiet if party == "quiet" else busy)()
            self.done[party] += 1
            if party == "quiet":
                self.waits.append(now() - float(sent))

        async def first(body: str):
            await call(body)

        async def second(body: str):
            await call(body)

        if priorities:
            app.handler("quiet", uses=self.db, priority=priorities[0])(first)
            app.handler("busy", uses=self.db, priority=priorities[1])(second)
        else:
            app.handler("in", uses=self.db, tenant="header:tenant")(first)

    def flood(self, harness, count):
        for _ in range(count):
            harness.put(self.sources[1], "busy 0", headers={"tenant": "busy"})

    async def trickle(self, harness, seconds):
        """Twenty a second. Forgets what happened before."""
        self.waits.clear()
        self.started.clear()
        self.done.clear()
        for _ in range(seconds * 20):
            harness.put(self.sources[0], f"quiet {now()}", headers={"tenant": "quiet"})
            await harness.advance(0.05)


def lasting(seconds):
    random = Random(0)
    return lambda: asyncio.sleep(seconds * random.uniform(0.5, 1.5))


PARTIES = [None, ("urgent", "background"), ("high", "default"), ("default", "default")]


@pytest.mark.parametrize("priorities", PARTIES[:2])
async def test_a_backlog_of_slower_calls_is_not_taken_for_a_queue(app, priorities):
    pool = asyncio.Semaphore(20)

    async def work(sleep):
        async with pool:
            await sleep()

    quick, slow = lasting(0.05), lasting(1)
    both = Neighbours(app, priorities, lambda: work(quick), lambda: work(slow))
    async with Harness(app) as harness:
        await both.trickle(harness, 5)
        both.flood(harness, 1200)
        await both.trickle(harness, 25)
        await both.trickle(harness, 20)
        assert both.done["busy"] > 0.6 * 19 * 20
        assert sorted(both.waits)[len(both.waits) // 2] < 0.5


async def test_quick_calls_do_not_raise_the_limit_for_slow_ones_that_have_yet_to_end(app):
    pool, work = asyncio.Semaphore(5), lasting(1)

    async def queue():
        async with pool:
            await work()

    both = Neighbours(app, PARTIES[1], lasting(0.01), queue)
    async with Harness(app) as harness:
        await both.trickle(harness, 5)
        both.flood(harness, 1000)
        for _ in range(500):
            harness.put("quiet", "quiet 0")
            await harness.advance(0.01)
        assert both.started["busy"] < 100


async def test_a_backlog_of_slower_calls_raises_no_level(app):
    both = Neighbours(app, PARTIES[1], lasting(0.02), lasting(0.5), adaptive=False, max_concurrency=40)
    async with Harness(app) as harness:
        await both.trickle(harness, 5)
        both.flood(harness, 1000)
        for _ in range(8):
            await both.trickle(harness, 1)
            assert both.db.level is Level.NORMAL
        assert both.done["busy"] > 2 * both.done["quiet"]


@pytest.mark.parametrize("marked", [False, True])
async def test_full_batches_raise_no_level_until_they_slow_down(app, marked):
    db, each = app.dependency("db", adaptive=False, max_concurrency=4), 0.005

    @app.handler("in", uses=db, batch_size=50)
    async def handle(items: list[bytes]):
        async with db.call() if marked else nullcontext():
            await asyncio.sleep(0.005 + each * len(items))

    async with Harness(app) as harness:
        for _ in range(50):
            harness.put("in", b"")
            await harness.advance(0.1)
        for _ in range(6000):
            harness.put("in", b"")
        for _ in range(8):
            await harness.advance(0.5)
            assert db.level is Level.NORMAL
        each *= 10
        await until(lambda: db.level >= Level.DEGRADED, 20)


@pytest.mark.parametrize("priorities", PARTIES[2:])
async def test_a_slow_handler_leaves_permits_to_a_quick_one(app, priorities):
    both = Neighbours(app, priorities, lasting(0.4), lasting(15), adaptive=False, max_concurrency=20)
    async with Harness(app) as harness:
        both.flood(harness, 200)
        await both.trickle(harness, 40)
        await both.trickle(harness, 10)
        assert both.done["quiet"] > 170
        assert max(both.waits) < 15 / 2
        assert both.done["busy"] > 2


async def test_handlers_take_turns_at_a_full_dependency_beside_a_busy_stranger(app):
    both = Neighbours(app, PARTIES[3], lasting(0.1), lasting(0.1), adaptive=False, max_concurrency=1)

    @app.handler("other", max_concurrency=1)
    async def other(body: bytes):
        await asyncio.sleep(0.01)

    async with Harness(app) as harness:
        both.flood(harness, 100)
        for _ in range(600):
            harness.put("other", b"")
        await both.trickle(harness, 5)
        assert min(both.done["quiet"], both.done["busy"]) >= 20


@pytest.mark.parametrize("priorities", PARTIES)
async def test_calls_that_hang_stop_nobody_else_and_their_backlog_resumes(app, priorities):
    hanging = True
    both = Neighbours(
        app, priorities, lasting(0.05), lambda: asyncio.sleep(1000 if hanging else 0.05), max_concurrency=100
    )
    async with Harness(app) as harness:
        await both.trickle(harness, 10)
        both.flood(harness, 300)
        await both.trickle(harness, 15)
        await both.trickle(harness, 5)
        assert both.done["quiet"] > 95
        assert max(both.waits) < 0.5
        if priorities != PARTIES[1]:
            hanging = False
            await until(lambda: both.done["busy"] > 200, 20)


async def test_a_lone_slow_handler_is_not_held_back(app):
    db, started = app.dependency("db", adaptive=False, max_concurrency=20), []

    @app.handler("in", uses=db)
    async def handle(body: bytes):
        started.append(now())
        await asyncio.sleep(60)

    async with Harness(app) as harness:
        for count in range(1, 21):
            harness.put("in", b"")
            await harness.advance(0.5)
            assert len(started) == count


async def test_a_tenant_whose_every_call_is_pushed_back_slows_no_other(app):
    down = True

    async def refuse():
        await asyncio.sleep(0.02)
        if down:
            raise Overloaded

    both = Neighbours(app, None, lasting(0.4), refuse)
    async with Harness(app) as harness:
        await both.trickle(harness, 5)
        both.flood(harness, 100)
        await both.trickle(harness, 12)
        await both.trickle(harness, 5)
        assert max(both.waits) < 1
        assert both.started["busy"] <= 15
        down = False
        await until(lambda: both.done["busy"] == 100, 30)


async def test_an_outage_that_lets_a_few_calls_through_is_not_blamed_on_its_tenants(app, caplog):
    random, calls = Random(0), 0

    @app.handler("in", tenant="key", order_by=None)
    async def handle(body: bytes):
        nonlocal calls
        calls += 1
        await asyncio.sleep(0.01)
        # It gets worse by degrees, so that each tenant has lost some calls before most are lost.
        if random.random() < min(calls / 200, 0.95):
            raise OSError

    async with Harness(app) as harness:
        for n in range(400):
            harness.put("in", b"", key=n % 8)
            await harness.advance(0.01)
    assert "Breaker of 'handler:handle' opened" in caplog.text


async def test_a_quick_success_just_before_an_outage_does_not_hide_it(app):
    db = app.dependency("db", timeout=2)

    @app.handler("in", uses=db, tenant="key", order_by=None)
    async def handle(seconds: float):
        await asyncio.sleep(seconds)

    async with Harness(app) as harness:
        for seconds in [0.05] * 10 + [100, 0.05] + [100] * 60:
            harness.put("in", seconds, key="one")
            await harness.advance(0.1)
        assert db.level >= Level.DEGRADED


async def test_the_last_timeouts_of_tenants_that_have_recovered_slow_no_other(app):
    db = app.dependency("db", timeout=8, adaptive=False, max_concurrency=400)

    @app.handler("in", uses=db, tenant="key", order_by=None)
    async def handle(sick: bool):
        await asyncio.sleep(100 if sick and now() < healed else 0.05)

    async with Harness(app) as harness:
        healed = now() + 20
        for n in range(300):
            harness.put("in", "false", key="well")
            harness.put("in", "true", key=n % 5)
            await harness.advance(0.1)
            assert now() < healed or db.level < Level.DEGRADED


async def test_a_lower_priority_may_fill_a_limit_of_its_own(app):
    api, started = app.dependency("api", rate=50), []

    @app.handler("high", uses=api, priority="high")
    async def high(body: bytes): ...

    @app.handler("low", uses=api, max_concurrency=2)
    async def low(body: bytes):
        started.append(now())
        await asyncio.sleep(10)

    async with Harness(app) as harness:
        for _ in range(300):
            harness.put("high", b"")
            harness.put("low", b"")
        await harness.advance(3)
        assert len(started) == 2


async def test_each_handler_is_asked_only_twice_for_a_permit_that_none_may_take(app, monkeypatch):
    db = app.dependency("db", adaptive=False, max_concurrency=30)

    async def work(seconds: float):
        await asyncio.sleep(seconds)

    app.handler("urgent", uses=db, priority="urgent")(work)
    for n in range(20):
        app.handler(f"in{n}", uses=db)(work)
    async with Harness(app) as harness:
        harness.put("urgent", 100)
        await harness.advance(0.3)
        for n in range(100):
            harness.put(f"in{n % 20}", 100)
        await harness.advance(0.3)
        asked = Counter()
        monkeypatch.setattr(Route, "take", lambda route, *_: asked.update([route]))
        harness.engine.workers.scheduler.take(harness.engine.clock.now())
        monkeypatch.undo()
        assert 1 <= max(asked.values()) <= 2


async def test_a_tenant_that_was_told_to_wait_does_not_return_in_one_burst(app):
    served = Counter()

    async def quota():
        served[second := int(now())] += 1
        refused = served[second] > 20
        await asyncio.sleep(0.02 if refused else 0.1)
        if refused:
            raise Overloaded(retry_after=1)

    both = Neighbours(app, None, lasting(0.05), quota, adaptive=False, max_concurrency=300)
    async with Harness(app) as harness:
        await both.trickle(harness, 1)
        both.flood(harness, 500)
        await both.trickle(harness, 2)
        await both.trickle(harness, 10)
        assert both.done["busy"] > 100
        assert both.started["busy"] < 2 * both.done["busy"]


@pytest.mark.parametrize(("calls", "batch_size"), [(100, None), (1, 50)])
async def test_a_tenant_that_is_told_to_wait_still_uses_its_quota(app, calls, batch_size):
    made = Counter()

    async def quota():
        made[second := int(now())] += 1
        if made[second] > calls:
            raise Overloaded(retry_after=second + 1 - now())
        await asyncio.sleep(0.1)

    async def one(body: str):
        await quota()

    async def many(body: list[str]):
        await quota()

    api = app.dependency("api", adaptive=False, max_concurrency=15)
    app.handler("in", uses=api, tenant="header:t", batch_size=batch_size)(many if batch_size else one)
    async with Harness(app) as harness:
        for _ in range(700):
            harness.put("in", "", headers={"t": "busy"})
        await harness.advance(6)
        assert len(harness.handled) > 0.9 * 6 * calls * (batch_size or 1)


async def test_a_shorter_wait_does_not_end_a_tenants_longer_one(app):
    starts = []

    @app.handler("in", tenant="key", order_by=None)
    async def handle(body: float):
        starts.append(now())
        if body and len(starts) <= 2:
            await asyncio.sleep(1 / body)
            raise Overloaded(retry_after=body)

    async with Harness(app) as harness:
        harness.put("in", "20", key="busy")
        harness.put("in", "2", key="busy")
        await harness.advance(30)
        assert starts[2] - starts[0] >= 20


@pytest.mark.parametrize("tenant", [None, "key"])
async def test_a_private_dependency_compares_calls_only_if_they_can_differ(app, monkeypatch, tenant):
    rounds = []
    monkeypatch.setattr(Mix, "_learn", lambda mix: rounds.append(mix))

    @app.handler("in", tenant=tenant, order_by=None)
    async def handle(body: str):
        await asyncio.sleep(0.01)

    async with Harness(app) as harness:
        for _ in range(50):
            harness.put("in", "", key="a")
        await harness.advance(1)
        assert bool(rounds) == bool(tenant)


async def test_many_failing_tenants_make_few_log_lines(app, caplog):
    @app.handler("in", tenant="key", order_by=None)
    async def handle(body: str):
        await asyncio.sleep(0.01)
        if body == "bad":
            raise OSError

    async with Harness(app) as harness:
        for tenant in range(40):
            for _ in range(22):
                harness.put("in", "bad", key=tenant)
                harness.put("in", "good", key="good")
                await harness.advance(0.01)
        await harness.advance(3)
    lines = [one.message for one in caplog.records if one.levelno > logging.DEBUG and "held" in one.message]
    assert 20 <= len(lines) <= 27
    assert "held back in all" in lines[-1]
