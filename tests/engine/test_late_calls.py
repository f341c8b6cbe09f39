"""Handlers that hold a permit for a while before they call."""

import asyncio
from random import Random

import pytest

from tidegate.testing import Harness

from .tools import now


class Pool:
    """Ten workers and calls of 100 ms, so 100 calls a second."""

    def __init__(self):
        self.workers = asyncio.Semaphore(10)
        self.calls = []

    async def call(self):
        began = now()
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
