"""The engine on each real broker."""

import asyncio
import contextlib
from collections import Counter

import pytest
from pydantic import BaseModel
from tenacity import stop_after_attempt

from tests.rigs import Record, eventually, on
from tidegate import App, Context, Level, Retry

from .tools import Order

real = on("kafka", "rabbitmq", "quorum")


@real
@pytest.mark.parametrize("count", [10_000, pytest.param(100_000, marks=pytest.mark.soak)])
async def test_keyed_messages_that_fail_once_all_finish_in_order(rig, count):
    source, order, failed = await rig.source(partitions=4), Order(), set()
    await rig.produce(source, (Record(b"%d" % n, b"%d" % (n % 997)) for n in range(count)))
    app = App(rig.broker(), group=rig.group)

    @app.handler(source, order_by="key")
    async def handle(n: int, ctx: Context):
        with order.running(ctx.message.key, n):
            await asyncio.sleep(0)
            if n % 100 == 0 and n not in failed:
                failed.add(n)
                raise OSError

    async with app.running():
        await eventually(lambda: sum(map(len, order.finished.values())) >= count, timeout=120)
    order.check(count)
    assert (len(failed), await rig.unsettled(source)) == (count // 100, 0)


@real
async def test_batches_isolate_a_bad_item_and_park_an_invalid_body_intact(rig):
    class Item(BaseModel):
        n: int

    source, done, invalid = await rig.source(), [], b'\xff\x00{"n":'
    await rig.produce(source, [invalid if n == 50 else b'{"n": %d}' % n for n in range(300)])
    app = App(rig.broker(), group=rig.group)

    @app.handler(source, batch_size=40)
    async def handle(items: list[Item], ctx: Context):
        if Item(n=70) in items and ctx.attempt == 1:
            raise OSError
        done.extend(item.n for item in items)

    async with app.running():
        await eventually(lambda: len(done) >= 299)
    assert (sorted(done), await rig.unsettled(source)) == ([n for n in range(300) if n != 50], 0)
    async with (await rig.connect()).parking(source) as parking:
        assert [(one.message.body, one.message.history.reason) async for one in parking] == [
            (invalid, "invalid")
        ]


@on("kafka", "quorum")
async def test_a_slow_dependency_throttles_and_healing_undoes_it(rig):
    urgent, background, done, delay = await rig.source(), await rig.source(), Counter(), 0.05
    await rig.produce(background, [b"x"] * 30_000)
    app = App(rig.broker(), group=rig.group)
    db = app.dependency("db", max_concurrency=20)

    async def query(body: bytes, ctx: Context):
        await asyncio.sleep(delay)
        done[ctx.message.source] += 1

    app.handler(urgent, priority="urgent", uses=db)(query)
    app.handler(background, priority="background", uses=db)(query)

    async def traffic():
        while True:
            await app.publish(urgent, b"x")
            await asyncio.sleep(0.1)

    async with app.running():
        sending = asyncio.create_task(traffic())
        (route,), window = app.engine.intakes[background].routes, app.engine.intakes[background].window
        urgent_window = app.engine.intakes[urgent].window
        await eventually(lambda: done[background] > 1000 and db.level == Level.NORMAL)
        delay = 0.75
        await eventually(lambda: db.level >= Level.DEGRADED and route.paused and not route.running)
        assert (window.requested, urgent_window.size < 64) == (0, True)
        before = done.copy()
        await eventually(lambda: done[urgent] > before[urgent] + 10)
        assert done[background] == before[background]
        delay = 0.05
        await eventually(lambda: db.level == Level.NORMAL and done[background] > before[background] + 200)
        assert min(window.size, urgent_window.size) >= 64
        sending.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await sending


@real
async def test_a_quiet_tenant_passes_a_flood_and_a_restart_repeats_nothing(rig):
    source, order, quiet = await rig.source(), Order(), []
    flood = [Record(b"%d" % n, b"%d" % (n % 20), [("tenant", b"flood")]) for n in range(4000)]
    await rig.produce(source, [*flood, Record(b"0", b"0", [("tenant", b"quiet")])])
    app = App(rig.broker(), group=rig.group)

    @app.handler(source, tenant="header:tenant", order_by="key", max_concurrency=2)
    async def handle(n: int, ctx: Context):
        with order.running((ctx.tenant, ctx.message.key), n):
            await asyncio.sleep(0 if quiet else 0.05)
        if ctx.tenant == "quiet":
            quiet.append(sum(map(len, order.finished.values())))

    async with app.running():
        await eventually(lambda: quiet)
    assert quiet[0] < 2000
    async with app.running():
        await eventually(lambda: sum(map(len, order.finished.values())) >= 4001)
    order.check(4001)


@on("memory", "kafka", "rabbitmq")
async def test_a_loop_that_starts_tasks_eagerly_changes_nothing(rig, caplog):
    source, order, failed = await rig.source(), Order(), set()
    await rig.produce(source, (Record(b"%d" % n) for n in range(200)))
    app = App(rig.broker(), group=rig.group)

    async def decode(body):
        return {"n": int(body), "key": int(body) % 7}

    @app.handler(source, decoder=decode, order_by="body:key")
    async def handle(body: dict):
        with order.running(body["key"], body["n"]):
            if body["n"] % 50 == 0 and body["n"] not in failed:
                failed.add(body["n"])
                raise OSError

    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    async with app.running():
        for count in (200, 400):
            await eventually(lambda count=count: sum(map(len, order.finished.values())) >= count)
            if count == 200:
                await rig.produce(source, (Record(b"%d" % n) for n in range(200, 400)))
    order.check(400)
    assert await rig.unsettled(source) == 0
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@real
@pytest.mark.parametrize("order_by", [None, "key"])
async def test_an_outage_of_one_handler_holds_up_no_other_of_its_source(rig, order_by):
    source, order, paid, broken = await rig.source(), Order(), [], True
    mails = [Record(b"%d" % n, b"%d" % (n % 4), [("type", b"mail")]) for n in range(3000)]
    await rig.produce(source, [*mails, Record(b"0", b"payer", [("type", b"payment")])])
    app = App(rig.broker(), group=rig.group, buffer_messages=500)

    @app.handler(source, route_by="header:type", when="mail", order_by=order_by)
    async def mail(n: int, ctx: Context):
        with order.running(ctx.message.key if order_by else n, n):
            if broken:
                raise OSError

    @app.handler(source, route_by="header:type", when="payment", order_by=order_by)
    async def pay(n: int):
        paid.append(n)

    async with app.running():
        await eventually(lambda: paid)
        broken = False
        await eventually(lambda: sum(map(len, order.finished.values())) >= 3000)
    order.check(3000)
    assert await rig.unsettled(source) == 0


@real
async def test_a_publish_that_fails_for_a_lost_broker_costs_no_attempt(rig):
    source, target, proxy, attempts = await rig.source(), await rig.source(), await rig.proxy(), []
    app = App(rig.broker(proxy.url), group=rig.group)

    @app.handler(source, order_by="key", retry=Retry(stop=stop_after_attempt(1)))
    async def handle(body: bytes, ctx: Context):
        attempts.append(ctx.attempt)
        if len(attempts) == 1:
            proxy.refuse()
            try:
                await app.publish(target, body)
            finally:
                proxy.heal()

    await rig.produce(source, [Record(b"body", b"key")])
    async with app.running():
        await eventually(lambda: len(attempts) > 1, "a second call")
    assert set(attempts) == {1}
