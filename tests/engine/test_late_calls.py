"""Handlers that hold a permit for a while before they call."""

import asyncio
from contextlib import suppress
from random import Random

import pytest

from tidegate import Overloaded, Refused
from tidegate.operations.findings import _of_route
from tidegate.operations.wire import Question
from tidegate.testing import Harness

from .tools import Gauge, now, until


class Pool:
    """Calls of 100 ms, so ten workers serve 100 a second."""

    def __init__(self, workers=10):
        self.workers = asyncio.Semaphore(workers)
        self.load = Gauge()
        self.calls = []

    async def call(self):
        began = now()
        with self.load:
            async with self.workers:
                await asyncio.sleep(0.1)
        self.calls.append(now() - began)

    async def measure(self):
        """Calls a second and their median latency, once the limit has settled."""
        await asyncio.sleep(10)
        self.calls.clear()
        await asyncio.sleep(15)
        return len(self.calls) / 15, sorted(self.calls)[len(self.calls) // 2]


def fill(harness, source, count):
    for _ in range(count):
        harness.put(source, b"x")


async def test_the_second_of_two_dependencies_is_kept_busy_with_a_short_queue(app):
    maps, db, pool, random = app.dependency("maps"), app.dependency("db"), Pool(), Random(0)

    @app.handler("a", uses=[maps, db])
    async def handle(body: bytes):
        async with maps.call():
            await asyncio.sleep(random.uniform(0.8, 1.2))
        async with db.call():
            await pool.call()

    async with Harness(app) as harness:
        fill(harness, "a", 4000)
        await asyncio.sleep(10)
        rate, latency = await pool.measure()
    assert rate >= 90
    assert latency <= 0.2


async def test_runs_that_make_no_call_do_not_leave_the_dependency_idle(app):
    db, pool, random = app.dependency("db"), Pool(), Random(0)

    @app.handler("a", uses=db)
    async def handle(body: bytes):
        if random.random() < 0.75:
            await asyncio.sleep(random.uniform(0.2, 0.8))
        else:
            async with db.call():
                await pool.call()

    async with Harness(app) as harness:
        fill(harness, "a", 11_000)
        rate, latency = await pool.measure()
    assert rate >= 90
    assert latency <= 0.2


@pytest.mark.parametrize(
    ("options", "timeout", "longest"), [({}, 300, 10), ({"wait": 1}, 300, 1), ({}, 13, 3)]
)
async def test_a_first_call_waits_behind_calls_that_hang_but_is_never_refused(app, options, timeout, longest):
    db, waits, hangs = app.dependency("db"), [], asyncio.Event()

    @app.handler("a", uses=db, timeout=timeout)
    async def handle(body: bytes):
        await asyncio.sleep(1)
        arrived = now()
        async with db.call(**options):
            waits.append(now() - arrived)
            await asyncio.sleep(1000 if hangs.is_set() else 0.01)

    async with Harness(app) as harness:
        fill(harness, "a", 8000)
        await asyncio.sleep(4)
        hangs.set()
        await asyncio.sleep(12)
        assert max(waits) == pytest.approx(longest, abs=0.01)
        assert not harness.errors


def late(app, dependency, call):
    """A handler of "a" that calls after about a second."""
    random = Random(0)

    @app.handler("a", uses=dependency)
    async def handle(body: bytes):
        await asyncio.sleep(random.uniform(0.5, 1.5))
        async with dependency.call():
            await call()


async def test_calls_outside_handlers_cannot_spend_the_extra_permits(app):
    db, pool = app.dependency("db"), Pool()
    late(app, db, pool.call)

    async def outside():
        async with db.call(wait=None):
            await pool.call()

    async with Harness(app) as harness:
        fill(harness, "a", 1500)
        await asyncio.sleep(30)
        pool.load.peak = 0
        await asyncio.gather(*(outside() for _ in range(300)))
    assert pool.load.peak <= 30


async def test_retry_after_pauses_handlers_that_call_late(app):
    db, pool, refused, full = app.dependency("db"), Pool(), [], asyncio.Event()

    async def call():
        if full.is_set():
            refused.append(now())
            raise Overloaded(retry_after=30)
        await pool.call()

    late(app, db, call)
    async with Harness(app) as harness:
        fill(harness, "a", 3000)
        await asyncio.sleep(15)
        full.set()
        await asyncio.sleep(25)
    assert refused[-1] - refused[0] < 8


async def test_those_who_waited_out_a_stall_keep_to_the_rate(app):
    db, began, flowing = app.dependency("db", rate="100/s"), [], asyncio.Event()
    flowing.set()

    @app.handler("a", uses=db)
    async def handle(body: bytes):
        await asyncio.sleep(1)
        async with db.call():
            began.append(now())
            await asyncio.sleep(0.01)
            await flowing.wait()

    async with Harness(app) as harness:
        fill(harness, "a", 3000)
        await asyncio.sleep(15)
        flowing.clear()
        await asyncio.sleep(3)
        began.clear()
        flowing.set()
        await asyncio.sleep(2)
        assert 100 <= len(began) <= 230


async def test_a_spell_without_calls_does_not_flood_the_dependency_afterwards(app):
    db, pool, random, cached = app.dependency("db"), Pool(2), Random(0), asyncio.Event()

    @app.handler("a", uses=db)
    async def handle(body: bytes):
        await asyncio.sleep(random.uniform(0.5, 1.5))
        if not cached.is_set():
            async with db.call():
                await pool.call()

    async with Harness(app) as harness:
        fill(harness, "a", 7000)
        await asyncio.sleep(20)
        cached.set()
        await asyncio.sleep(60)
        cached.clear()
        pool.load.peak = 0
        await asyncio.sleep(20)
    assert 2 <= pool.load.peak <= 10


@pytest.mark.parametrize("timeout", [None, 2])
async def test_blocks_nested_in_opposite_orders_do_not_wait_for_each_other(app, timeout):
    maps, db = app.dependency("maps", timeout=timeout), app.dependency("db", timeout=timeout)
    pools, random, waits = {maps: Pool(4), db: Pool(4)}, Random(0), []

    @app.handler("a", uses=[maps, db])
    async def handle(body: bytes):
        outer, inner = random.sample([maps, db], 2)
        await asyncio.sleep(random.uniform(0.5, 1.5))
        async with outer.call():
            await pools[outer].call()
            arrived = now()
            async with inner.call():
                waits.append(now() - arrived)
                await pools[inner].call()

    async with Harness(app) as harness:
        fill(harness, "a", 2000)
        await asyncio.sleep(40)
        assert max(waits) < 5
        assert not harness.errors


async def test_blocks_nested_in_their_own_dependency_do_not_stall_it(app):
    db, pool, random = app.dependency("db"), Pool(), Random(1)

    async def call():
        await pool.call()
        if random.random() < 0.2:
            async with db.call():
                await pool.call()

    late(app, db, call)
    async with Harness(app) as harness:
        fill(harness, "a", 4000)
        await asyncio.sleep(40)
        assert len(pool.calls) > 2500


@pytest.mark.parametrize("options", [{}, {"max_concurrency": 1}, {"rate": 15}])
async def test_handlers_that_all_nest_their_dependency_survive_a_backlog_and_an_outage(app, options):
    db, down, inside = app.dependency("db", **options), False, Gauge()

    async def query():
        async with db.call():
            await asyncio.sleep(0.01)
            if down:
                raise OSError

    @app.handler("a", uses=db)
    async def handle(body: int):
        async with db.call():
            with inside:
                await asyncio.sleep(0.01)
                await query()
                await query()

    async with Harness(app) as harness:
        bulkhead = harness.engine.governor.bulkheads["db"]
        for n in range(30):
            harness.put("a", n)
        await until(lambda: len(harness.handled) == 30, 10)
        assert not harness.deferred
        down = True
        for n in range(30):
            harness.put("a", n)
        await until(lambda: bulkhead.breaker.is_open, 10)
        down = False
        await until(lambda: len(harness.handled) == 60, 30)
        assert (bulkhead.in_flight, bulkhead.door.inside) == (0, 0)
    assert inside.peak <= bulkhead.ceiling


async def test_cancelled_and_refused_blocks_leave_no_permit_or_place_behind(app):
    db, pool, random = app.dependency("db"), Pool(2), Random(0)

    async def call(depth):
        with suppress(TimeoutError, Refused):
            async with asyncio.timeout(random.uniform(0, 1)), db.call(wait=random.choice([0, 0.1, None])):
                await pool.call()
                await asyncio.gather(*(call(depth - 1) for _ in range(depth)))

    @app.handler("a", uses=db)
    async def handle(body: bytes):
        await asyncio.sleep(random.uniform(0.5, 1.5))
        await asyncio.gather(call(random.choice([0, 0, 0, 2])), call(0))

    async with Harness(app) as harness:
        fill(harness, "a", 300)
        await until(lambda: not harness.pending("a"), 600)
        bulkhead = harness.engine.governor.bulkheads["db"]
        assert (bulkhead.in_flight, bulkhead.door.inside) == (0, 0)


async def test_why_tells_permits_from_calls(app):
    db, pool = app.dependency("db"), Pool()
    late(app, db, pool.call)
    async with Harness(app) as harness:
        fill(harness, "a", 4000)
        await asyncio.sleep(20.03)  # Between ticks, since the permits that one adds are free for an instant.
        engine, question = harness.engine, Question(source="a")
        (route,) = engine.intakes["a"].routes
        assert any("on their way to a call" in text for _, text in _of_route(engine, route, question))


async def test_a_handler_that_calls_at_once_does_not_spend_the_extra_permits(app):
    db, pool, gauge, random = app.dependency("db"), Pool(), Gauge(), Random(0)

    @app.handler("late", uses=db)
    async def late(body: bytes):
        await asyncio.sleep(random.uniform(1, 3))
        async with db.call():
            await pool.call()

    @app.handler("whole", uses=db)
    async def whole(body: bytes):
        with gauge:
            await pool.call()

    async with Harness(app) as harness:
        fill(harness, "late", 1500)
        await asyncio.sleep(40)
        fill(harness, "whole", 1000)
        await asyncio.sleep(5)
    assert 10 <= gauge.peak <= 40


async def test_a_nested_block_waits_out_a_retry_after(app):
    db, calls = app.dependency("db"), []

    @app.handler("a", uses=db)
    async def handle(body: bytes):
        async with db.call():
            for _ in range(2):
                with suppress(Overloaded):
                    async with db.call():
                        calls.append(now())
                        raise Overloaded(retry_after=2)

    async with Harness(app) as harness:
        harness.put("a", b"")
        await until(lambda: harness.handled, 5)
        assert harness.engine.governor.bulkheads["db"].in_flight == 0
    assert calls[1] - calls[0] >= 2
