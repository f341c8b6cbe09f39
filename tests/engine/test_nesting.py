"""Blocks that hold a permit while they wait for another."""

import asyncio
from contextlib import suppress
from random import Random

import pytest

from tidegate import Refused
from tidegate.operations.findings import _of_route
from tidegate.operations.wire import Question
from tidegate.testing import Harness

from .test_late_calls import Pool, fill
from .tools import Gauge, now, run_virtually, until


def fixed(limit):
    return {"max_concurrency": limit, "adaptive": False}


class Service:
    """It serves 100 calls a second, and counts a block as a call for as long as it is open."""

    def __init__(self, app, name, options):
        self.dependency = app.dependency(name, **options)
        self.pool, self.blocks, self.down = Pool(), Gauge(), False

    async def call(self, *inner, width=1):
        async with self.dependency.call():
            with self.blocks:
                await self.pool.call()
                if inner and width == 1:
                    await inner[0].call(*inner[1:])
                elif inner:
                    await asyncio.gather(*(inner[0].call(*inner[1:], width=width) for _ in range(width)))
                if self.down:
                    raise OSError


def nest(app, source, outer, *inner, width=1, named=True):
    async def handle(body: bytes):
        await outer.call(*inner, width=width)

    app.handler(source, name=source, uses=outer.dependency if named else ())(handle)


async def drains(harness, sources, count, within, *services):
    for source in sources:
        fill(harness, source, count)
    await until(lambda: not any(map(harness.pending, sources)), within)
    assert not harness.parked
    for service in services:
        bulkhead = harness.engine.governor.bulkheads[service.dependency.name]
        assert service.blocks.peak <= bulkhead.ceiling
        assert (bulkhead.in_flight, bulkhead.door.inside) == (0, 0)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(
    ("options", "count"), [({}, 400), ({"timeout": 2}, 400), ({"max_concurrency": 8}, 150), (fixed(2), 40)]
)
async def test_a_backlog_of_blocks_that_gather_calls_of_their_dependency_drains(app, options, count, named):
    db = Service(app, "db", options)
    nest(app, "a", db, db, width=3, named=named)
    async with Harness(app) as harness:
        await drains(harness, "a", count, 25, db)


async def test_each_depth_of_gathering_has_a_permit_kept(app):
    db = Service(app, "db", fixed(3))
    nest(app, "a", db, db, db, width=2)
    async with Harness(app) as harness:
        await drains(harness, "a", 30, 40, db)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(
    ("options", "count"), [({}, 600), ({"timeout": 2}, 600), ({"max_concurrency": 8}, 200), (fixed(1), 30)]
)
async def test_backlogs_that_nest_in_opposite_orders_drain_together(app, options, count, named):
    db, maps = Service(app, "db", options), Service(app, "maps", options)
    nest(app, "a", db, maps, named=named)
    nest(app, "b", maps, db, named=named)
    async with Harness(app) as harness:
        draining = asyncio.create_task(drains(harness, "ab", count, 30, db, maps))
        await until(lambda: len(harness.handled) >= count, 30)
        assert max(map(harness.pending, "ab")) < 0.8 * count
        await draining


async def test_a_cycle_of_three_handlers_that_mark_only_the_other_call_drains(app):
    services = [Service(app, name, fixed(2)) for name in "abc"]

    def register(used, called):
        @app.handler(used.dependency.name, name=used.dependency.name, uses=used.dependency)
        async def handle(body: bytes):
            await asyncio.sleep(0.05)
            await called.call()

    for n in range(3):
        register(services[n - 1], services[n])
    async with Harness(app) as harness:
        await drains(harness, "abc", 50, 25, *services)


async def test_a_probe_that_gathers_calls_ends_an_outage(app):
    db = Service(app, "db", {})
    nest(app, "a", db, db, width=3)
    async with Harness(app) as harness:
        db.down = True
        fill(harness, "a", 100)
        await until(lambda: harness.engine.governor.bulkheads["db"].breaker.is_open, 20)
        await asyncio.sleep(10)
        db.down = False
        await drains(harness, "a", 0, 40, db)


async def test_nested_calls_do_not_keep_an_urgent_handler_out(app):
    db, maps, random, waits = Service(app, "db", {}), Service(app, "maps", {}), Random(0), []
    nest(app, "a", db, maps)
    nest(app, "b", maps, db)

    @app.handler("urgent", uses=db.dependency, priority="urgent")
    async def urgent(sent: float):
        waits.append(now() - sent)
        await db.call()

    async with Harness(app) as harness:
        fill(harness, "a", 2500)
        fill(harness, "b", 2500)
        for _ in range(80):
            harness.put("urgent", now())
            await asyncio.sleep(random.random())
        assert len(waits) > 75
        assert max(waits) < 2


@pytest.mark.parametrize("gathered", [True, False])
async def test_nested_calls_leave_the_rate_to_a_higher_priority(app, gathered):
    api = app.dependency("api", rate=10, adaptive=False)

    async def page():
        async with api.call():
            pass

    @app.handler("a", uses=api, priority="background")
    async def export(body: bytes):
        async with api.call():
            if gathered:
                await asyncio.gather(*(page() for _ in range(30)))
            else:
                for _ in range(30):
                    await page()

    async with Harness(app) as harness:
        fill(harness, "a", 5)
        for _ in range(5):
            await asyncio.sleep(1.03)
            async with api.call(priority="urgent", wait=0.3):
                pass


async def test_calls_that_hang_hold_up_no_handler_that_only_shares_a_partner(app):
    db, maps = Service(app, "db", {}), Service(app, "maps", {})
    nest(app, "a", db, maps)
    nest(app, "b", maps, db)
    nest(app, "c", db)
    nest(app, "d", maps)
    async with Harness(app) as harness:
        await drains(harness, "ab", 50, 10, db, maps)
        fill(harness, "d", 1000)
        await asyncio.sleep(5)
        maps.pool.workers = asyncio.Semaphore(0)
        await asyncio.sleep(5)
        bulkhead = harness.engine.governor.bulkheads["maps"]
        assert bulkhead.in_flight > bulkhead.limit
        await drains(harness, "c", 100, 3, db)


async def test_a_permit_is_kept_only_on_a_cycle_and_only_while_that_is_in_use(app):
    db, maps = Service(app, "db", fixed(4)), Service(app, "maps", fixed(4))
    nest(app, "a", db, maps, width=2)
    nest(app, "b", db, db, width=2)
    async with Harness(app) as harness:
        engine = harness.engine
        bulkheads = [engine.governor.bulkheads[name] for name in ("db", "maps")]
        await drains(harness, "a", 20, 10, db, maps)
        assert [one.limit for one in bulkheads] == [4, 4]
        fill(harness, "b", 60)
        await asyncio.sleep(5)
        assert [one.limit for one in bulkheads] == [3, 4]
        found = _of_route(engine, engine.intakes["b"].routes[0], Question(source="b"))
        assert any("kept for nested calls" in text for _, text in found)
        await asyncio.sleep(630)
        assert [one.limit for one in bulkheads] == [4, 4]


def test_a_block_keeps_its_permit_while_one_nested_in_it_waits_for_the_rate(app):
    db, calls = app.dependency("db", rate=2, **fixed(1)), Gauge()

    async def nesting():
        async with db.call():
            with suppress(Refused):
                async with db.call(wait=0.7, priority="background"):
                    pass
            with calls:
                await asyncio.sleep(1)

    async def urgent():
        await asyncio.sleep(0.1)
        async with db.call(priority="urgent"):
            with calls:
                await asyncio.sleep(2)

    async def main():
        await asyncio.gather(nesting(), urgent())
        assert (calls.peak, app.governor().bulkheads["db"].in_flight) == (1, 0)

    run_virtually(main())


async def test_a_task_that_no_block_waits_for_costs_a_permit_only_briefly(app):
    db, tasks = Service(app, "db", fixed(2)), []

    @app.handler("a", uses=db.dependency)
    async def handle(body: bytes):
        async with db.dependency.call():
            if not tasks:
                tasks.append(asyncio.create_task(db.call()))
            await asyncio.sleep(1)

    async with Harness(app) as harness:
        await drains(harness, "a", 100, 60, db)


async def test_nesting_that_has_stalled_is_remembered_between_backlogs(app):
    db = Service(app, "db", fixed(2))
    nest(app, "a", db, db, width=2)
    async with Harness(app) as harness:
        await drains(harness, "a", 4, 10, db)
        await asyncio.sleep(60)
        await drains(harness, "a", 4, 2, db)
