"""Work that could be shut out for good by other work."""

import asyncio

import pytest
from tenacity import stop_after_attempt, wait_fixed

from tidegate import App, Context, Defer, Overloaded, Retry
from tidegate.testing import Harness

from .tools import Order, now, until


def count(harness, source):
    return sum(message.source == source for message in harness.handled)


@pytest.mark.parametrize("key", [None, "own"])
@pytest.mark.parametrize("error", [Defer, Overloaded])
async def test_messages_that_keep_deferring_do_not_shut_out_fresh_ones(app, error, key):
    @app.handler("in", max_concurrency=4)
    async def handle(body: str):
        await asyncio.sleep(0.2)
        if body == "again":
            raise error

    async with Harness(app) as harness:
        for n in range(60):
            harness.put("in", "again" if n < 40 else "fresh", key=key and n)
        await until(lambda: len(harness.handled) == 20, 40)


@pytest.mark.parametrize("limit", [1, 4])
async def test_a_handler_with_two_busy_dependencies_gets_its_turn(app, limit):
    async def work(seconds: float):
        await asyncio.sleep(seconds)

    for name in "ab":
        app.handler(name, uses=app.dependency(name, max_concurrency=limit, adaptive=False))(work)
    app.handler("both", uses=["a", "b"])(work)
    async with Harness(app) as harness:
        for _ in range(2000):
            harness.put("a", 0.07)
            harness.put("b", 0.11)
        await harness.advance(1)
        for _ in range(20):
            harness.put("both", 0.05)
        await until(lambda: count(harness, "both") == 20, 15)


async def test_waiting_callers_of_a_lower_priority_do_not_shut_out_a_handler(app):
    db = app.dependency("db", max_concurrency=5, adaptive=False)

    @app.handler("in", priority="urgent", uses=db)
    async def handle(body: bytes): ...

    async def backfill():
        while not harness.handled:
            async with db.call(priority="optional", wait=None):
                await asyncio.sleep(0.1)

    async with Harness(app) as harness:
        callers = asyncio.gather(*(backfill() for _ in range(20)))
        await harness.advance(1.05)
        harness.put("in", b"x")
        await until(lambda: harness.handled, 0.3)
        await callers


@pytest.mark.parametrize("rate", [2, 20, 500])
async def test_waiting_callers_of_a_lower_priority_get_the_rate_that_a_handler_leaves(app, rate):
    api, calls = app.dependency("api", rate=rate), []

    @app.handler("in", priority="urgent", uses=api)
    async def handle(body: bytes): ...

    async def backfill():
        while True:
            async with api.call(priority="background", wait=None):
                calls.append(now())

    async with Harness(app) as harness:
        caller = asyncio.create_task(backfill())
        await harness.advance(2)
        calls.clear()
        for _ in range(5 * rate):
            harness.put("in", b"x")
        await until(lambda: len(harness.handled) == 5 * rate, 5.7)
        await harness.advance(5)
        caller.cancel()
    assert 4.5 * rate <= len(calls) <= 5.5 * rate


async def test_a_handler_may_work_for_longer_than_its_dependencys_timeout_before_calling_it(app):
    psp = app.dependency("psp", timeout="2s")

    @app.handler("in", uses=psp)
    async def handle(body: bytes):
        await asyncio.sleep(3)
        async with psp.call():
            pass

    async with Harness(app) as harness:
        for n in range(10):
            harness.put("in", n)
        await until(lambda: len(harness.handled) == 10, 40)


async def test_an_outage_of_a_dependency_that_is_not_in_uses_parks_nothing(app):
    maps = app.dependency("maps")

    @app.handler("in", retry=Retry(wait=wait_fixed(1), stop=stop_after_attempt(3)))
    async def handle(body: bytes):
        async with maps.call():
            await asyncio.sleep(0.01)
            if now() < healed:
                raise OSError

    async with Harness(app) as harness:
        healed = now() + 30
        for n in range(60):
            harness.put("in", n)
        await until(lambda: len(harness.handled) == 60, 60)


async def test_a_buggy_handler_does_not_open_the_breaker_of_a_dependency_that_serves_others(app, caplog):
    db = app.dependency("db")

    @app.handler("buggy", priority="high", uses=db)
    async def buggy(body: bytes):
        raise KeyError

    @app.handler("well", uses=db)
    async def well(body: bytes): ...

    async with Harness(app) as harness:
        await harness.send("well", b"x")
        for n in range(500):
            harness.put("buggy", n)
        for sent in range(2, 20):
            harness.put("well", b"x")
            await harness.advance(1)
            assert count(harness, "well") == sent
    assert "Breaker of 'db' opened" not in caplog.text
    assert caplog.text.count("Breaker of 'handler:buggy' opened") == 1


@pytest.mark.parametrize("tenant", [None, "header:tenant"])
@pytest.mark.parametrize("keys", [0, 3, 2000])
@pytest.mark.parametrize("stall", ["pause", "outage"])
async def test_a_stalled_handler_holds_up_no_other_of_its_source(stall, keys, tenant):
    app, order, stalled = App("memory://", group="g", buffer_messages=1000), Order(), True
    paid = []

    @app.handler("in", route_by="header:type", when="mail", tenant=tenant, priority="optional")
    async def mail(n: int, ctx: Context):
        with order.running(ctx.message.key or n, n):
            await asyncio.sleep(0.001)
            if stalled:
                raise OSError

    @app.handler("in", route_by="header:type", when="payment", tenant=tenant)
    async def pay(n: int):
        paid.append(n)

    async with Harness(app) as harness:
        harness.force_level("degraded" if stall == "pause" else None)
        for n in range(4000):
            key = n % keys if keys else None
            headers = {"type": "mail", "tenant": str(n % (keys or 3) % 3)}
            harness.put("in", n, key=key, headers=headers)
        for n in range(3):
            harness.put("in", n, key="payer", headers={"type": "payment", "tenant": str(n)})
            await until(lambda: n in paid, 15)  # noqa: B023
            await harness.advance(5)
        stalled = False
        harness.force_level(None)
        await until(lambda: harness.pending("in") == 0, 60)
        assert not harness.parked
    order.check(4000)


@pytest.mark.parametrize(
    ("priority", "rate", "least"),
    [("urgent", 100, 0.9), ("urgent", 13, 0.4), ("default", 100, 0.4), ("background", 100, 0.05)],
)
async def test_a_handler_with_two_rates_gets_its_share_of_them(app, priority, rate, least):
    async def work(body: bytes):
        await asyncio.sleep(0.003)

    app.handler("a", uses=app.dependency("a", rate=rate))(work)
    app.handler("b", uses=app.dependency("b", rate=1.3 * rate))(work)
    app.handler("both", uses=["a", "b"], priority=priority)(work)
    async with Harness(app) as harness:
        for _ in range(20 * rate):
            for source in "a", "b", "both":
                harness.put(source, b"")
        await harness.advance(11)
        assert count(harness, "both") >= least * 10 * rate
        assert count(harness, "a") >= 0.02 * 10 * rate
        assert 10 * rate <= count(harness, "a") + count(harness, "both") <= 11.1 * rate


@pytest.mark.parametrize(
    ("other", "limit"), [({"rate": 0.2}, None), ({"max_concurrency": 1}, None), ({}, 1)], ids=str
)
async def test_a_slow_rate_is_not_kept_for_a_handler_that_waits_for_something_else(app, other, limit):
    api = app.dependency("api", rate=10)

    @app.handler("plain", uses=api)
    async def plain(body: bytes): ...

    @app.handler("both", uses=[api, app.dependency("other", **other)], max_concurrency=limit)
    async def both(body: bytes):
        await asyncio.sleep(3)

    async with Harness(app) as harness:
        for _ in range(300):
            harness.put("plain", b"")
            harness.put("both", b"")
        await harness.advance(20)
        assert count(harness, "plain") >= 180
        assert count(harness, "both") >= 3


@pytest.mark.parametrize("rate", [10, 100])
async def test_a_backlog_of_a_higher_priority_leaves_some_of_a_rate_to_further_calls(app, rate):
    api = app.dependency("api", rate=rate)

    @app.handler("high", uses=api, priority="high")
    async def once(body: bytes): ...

    @app.handler("default", uses=api)
    async def twice(body: bytes):
        for _ in range(2):
            async with api.call():
                await asyncio.sleep(0.003)

    async with Harness(app) as harness:
        for _ in range(25 * rate):
            harness.put("high", b"")
            harness.put("default", b"")
        await harness.advance(20)
        assert count(harness, "default") >= 0.02 * 20 * rate
        assert count(harness, "high") >= 0.8 * 20 * rate


async def drain_after_a_pause(app, keys=0):
    """Returns the seconds that 10,000 mails take, which were set aside while their handler was paused."""

    @app.handler("in", route_by="header:type", when="payment")
    async def pay(n: int): ...

    async with Harness(app) as harness:
        harness.force_level("degraded")
        for n in range(10_000):
            harness.put("in", n, key=n % keys if keys else None, headers={"type": "mail"})
        harness.put("in", 0, headers={"type": "payment"})
        await until(lambda: harness.handled, 15)
        harness.force_level(None)
        return await until(lambda: harness.pending("in") == 0, 100)


async def test_keyless_messages_that_were_set_aside_come_back_at_full_concurrency(app):
    @app.handler("in", route_by="header:type", when="mail", priority="optional")
    async def mail(n: int):
        await asyncio.sleep(1)

    assert await drain_after_a_pause(app) < 30


@pytest.mark.parametrize("keys", [1, 3])
async def test_a_batch_does_not_wait_for_more_than_the_lanes_of_its_keys_may_give(app, keys):
    @app.handler("in", route_by="header:type", when="mail", priority="optional", batch_size=999, batch_wait=2)
    async def mail(numbers: list[int]):
        await asyncio.sleep(0.05)

    assert await drain_after_a_pause(app, keys) < 15
