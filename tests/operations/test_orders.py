"""Standing orders: who obeys them, for how long, and how they are stored."""

import asyncio
import enum
import json
import re
from contextlib import aclosing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rigs import eventually, on
from tidegate import App, BrokerError, ConfigError, Level
from tidegate.cli.views import fleet_view
from tidegate.clock import running_clock
from tidegate.operations.desk import RollCall
from tidegate.operations.orders import Order, OrderBook, new_order
from tidegate.operations.wire import Answer, Ask, Beat

from .support import Team, now, numbered, of_tenant, virtual

STORED = {
    "order/pause/pay%2Fments/ac%20me": b'{"format":1,"id":"a","kind":"pause","subject":"pay/ments",'
    b'"tenant":"ac me","issued":1800000000.0,"until":1800001800.0}',
    "order/rate/db": b'{"format":1,"id":"b","kind":"rate","subject":"db","rate":0.5,"issued":1.0}',
    "order/concurrency/db": b'{"format":1,"id":"c","kind":"concurrency","subject":"db","concurrency":2,'
    b'"issued":1.0}',
    "order/level": b'{"format":1,"id":"d","kind":"level","level":"degraded","issued":1.0}',
}


@pytest.mark.parametrize("key", STORED)
def test_the_stored_form_is_pinned(key):
    order = Order.unpack(STORED[key])
    assert (order.key, order.pack()) == (key, STORED[key])


@pytest.mark.parametrize(
    "change",
    [{"format": 2}, {"format": None}, {"rate": 0}, {"rate": None}, {"subject": "other"}, {"until": 1e300}],
)
def test_a_damaged_or_newer_order_is_ignored(change, caplog):
    fields = {k: v for k, v in (json.loads(STORED["order/rate/db"]) | change).items() if v is not None}
    book = OrderBook()
    book.hear("order/rate/db", json.dumps(fields).encode())
    assert list(book) == []
    assert "Ignoring the order" in caplog.text


@given(st.binary(max_size=50) | st.sampled_from([b"[" * 100_000, b"null", b'{"format":1}', b"1e999"]))
def test_noise_is_no_value(noise):
    assert [kind.unpack(noise) for kind in (Order, Beat, Ask, Answer)] == [None] * 4


@on("memory", "kafka", "rabbitmq")
async def test_a_pause_stops_every_worker_and_those_that_join_later(rig):
    async with Team(rig) as team:
        paused, other = await team.source(2), await team.source(2)
        first, operator = await team.start(), team.app()
        receipt = await operator.pause(paused)
        assert (len(receipt.obeyed), receipt.unconfirmed) == (1, [])
        await rig.produce(paused, numbered(20))
        await team.stop(first)

        await asyncio.gather(team.start(), team.start())
        await rig.produce(other, numbered(20))
        await eventually(lambda: team.count(source=other) >= 20, "the other source")
        assert team.count(source=paused) == 0
        assert [order.subject for order in await operator.orders()] == [paused]

        receipt = await operator.resume(paused)
        assert (len(receipt.lifted), receipt.standing, receipt.unconfirmed) == (1, [], [])
        await eventually(lambda: team.count(source=paused) >= 20, "the resumed source")


@on("kafka")
async def test_pauses_hold_through_rebalances_and_end_when_they_should(rig):
    async with Team(rig) as team:
        by_hand, timed, free = [await team.source(2) for _ in range(3)]
        first, operator = await team.start(), team.app()
        await operator.pause(by_hand)
        ends = now() + 6
        await operator.pause(timed, duration=6)
        for source in team.sources:
            await rig.produce(source, numbered(40))

        second = await team.start()

        async def both_work():
            await rig.produce(free, numbered(4))
            return team.count(source=free, worker=second) and team.count(source=free, worker=first)

        await eventually(both_work, "the rebalance")
        await team.stop(first)
        await eventually(lambda: team.count(source=timed) >= 40, "the end of the timed pause")
        assert team.count(source=timed) == team.count(ends, source=timed)
        assert team.count(source=by_hand) == 0
        await operator.resume(by_hand)
        await eventually(lambda: team.count(source=by_hand) == 40, "the resumed source")


@virtual
async def test_a_tenant_is_paused_alone_and_for_as_long_as_asked(rig):
    async with Team(rig, tenant="header:tenant") as team:
        source = await team.source()
        worker = await team.start()
        await worker.pause(source, tenant="acme", duration="1m")
        await rig.produce(source, of_tenant(b"acme", 3000) + of_tenant(b"other", 10))
        receipt = await worker.resume(source)
        assert (receipt.lifted, [order.tenant for order in receipt.standing]) == ([], ["acme"])
        await asyncio.sleep(59)
        assert team.count() == 10
        await asyncio.sleep(2)
        assert team.count() > 10
        await eventually(lambda: team.count() == 3010)
        assert await worker.orders() == []


@virtual
async def test_a_tenant_pause_binds_from_the_first_message(rig):
    async with Team(rig, tenant="header:tenant") as team:
        source = await team.source()
        await rig.produce(source, of_tenant(b"acme", 5) + of_tenant(b"other", 1))
        await team.app().pause(source, tenant="acme")
        await team.start()
        await asyncio.sleep(2)
        assert team.count() == 1


@virtual
async def test_limits_replace_the_settings_until_they_are_lifted(rig):
    async with Team(rig, {"max_concurrency": 4, "adaptive": False}) as team:
        source = await team.source(2)
        await rig.produce(source, numbered(12_000))
        await team.start()
        operator = await team.start()
        assert await team.rate(2) == pytest.approx(800, rel=0.05)
        await operator.limit("db", concurrency=1)
        assert await team.rate(2) == pytest.approx(200, rel=0.05)
        await operator.limit("db", rate="50/s", duration=6)
        await asyncio.sleep(1)
        assert await team.rate(4) == pytest.approx(50, rel=0.05)
        await asyncio.sleep(1.5)
        assert await team.rate(2) == pytest.approx(200, rel=0.05)
        assert len((await operator.unlimit("db")).lifted) == 1
        assert await team.rate(2) == pytest.approx(800, rel=0.05)


@virtual
async def test_a_limit_on_a_private_dependency_binds_from_the_first_message(rig):
    async with Team(rig) as team:
        source = await team.source()
        receipt = await team.app().limit("handler:handle", rate="2/s")
        assert (receipt.obeyed, receipt.unconfirmed) == ([], [])
        await rig.produce(source, numbered(100))
        await team.start()
        await asyncio.sleep(5)
        assert 8 <= team.count() <= 11


@virtual
async def test_a_held_level_pauses_background_work(rig):
    async with Team(rig, priority="background") as team:
        source = await team.source()
        worker = await team.start()
        await team.app().hold_level(" Degraded")
        await rig.produce(source, numbered(5))
        await asyncio.sleep(30)
        assert (worker.level, team.count()) == (Level.DEGRADED, 0)
        await team.app().hold_level("AUTO")
        await eventually(lambda: team.count() == 5, timeout=2)


@virtual
async def test_a_worker_that_cannot_confirm_is_named(rig):
    async with Team(rig) as team:
        source = await team.source(2)
        _, mute = await team.start(), await team.start()
        await asyncio.sleep(2)
        team.cut_off(mute)
        receipt = await team.app().pause(source)
        assert (len(receipt.obeyed), len(receipt.unconfirmed)) == (1, 1)


@virtual
async def test_a_channel_that_cannot_be_read_does_not_stop_consumption(rig, caplog):
    async def refuse():
        raise BrokerError("not allowed")
        yield

    async with Team(rig) as team:
        source = await team.source()
        await rig.produce(source, numbered(5))
        await team.app().pause(source)
        worker = team.app()
        team.brokers[worker].listen = refuse
        await team.start(worker)
        await eventually(lambda: team.count() == 5, timeout=1)
        assert "cannot be read: not allowed" in caplog.text

        del team.brokers[worker].listen
        await asyncio.sleep(2)
        await rig.produce(source, numbered(5))
        assert await team.rate(5) == 0


@virtual
async def test_noise_on_the_channel_disturbs_no_worker(rig):
    async with Team(rig) as team:
        source = await team.source()
        worker, stranger = await team.start(), await rig.connect()
        beat = b'{"format":1,"worker":"w","serial":1,"uses":{"db":%s}}'
        uses = b'{"rank":9}', b'{"level":"huge"}', b'{"behind":NaN}', b'{"limiter":{"limit":-1e300}}'
        for key in "beat", "ask", "answer", "order/level", "order/", "other":
            for value in None, b"", b"\xff", b"[]", *(beat % use for use in uses):
                await stranger.broadcast(key, value, keep=False)
        await asyncio.sleep(2)
        await rig.produce(source, numbered(5))
        await eventually(lambda: team.count() == 5)
        assert worker.level is Level.NORMAL
        assert len((await worker.pause(source)).obeyed) == 1


@on("memory")
@pytest.mark.parametrize(
    ("order", "complaint"),
    [
        (lambda app: app.pause("ordres"), "did you mean 'orders'"),
        (lambda app: app.resume("ordres"), "did you mean 'orders'"),
        (lambda app: app.pause("orders", tenant="acme"), "has no tenant="),
        (lambda app: app.resume("orders", tenant=""), "tenant: expected 1 to"),
        (lambda app: app.pause("orders", duration="soon"), "duration: expected a duration"),
        (lambda app: app.pause("orders", duration=0), "duration: expected more than zero"),
        (lambda app: app.pause("orders", duration="99999999w"), "duration: expected at most 1,000 years"),
        (lambda app: app.limit("bd", rate=1), "no dependency 'bd'"),
        (lambda app: app.limit("db"), "needs a rate"),
        (lambda app: app.limit("db", rate="0/s"), "rate: expected a rate above zero"),
        (lambda app: app.limit("db", concurrency=0), "concurrency: Input should be greater"),
        (lambda app: app.limit("db", concurrency=1001), "can only lower"),
        (lambda app: app.hold_level("high"), "A level is one of"),
    ],
)
async def test_a_bad_order_is_refused_and_not_stored(rig, order, complaint):
    app = Team(rig).app(["orders"])
    with pytest.raises(ConfigError, match=complaint):
        await order(app)
    assert await app.orders() == []


@virtual
@pytest.mark.parametrize("typed", ["orders.*", "orders.{eu,us}", "orders.(eu|us)"])
async def test_a_pattern_is_not_taken_for_a_source(rig, typed):
    app = Team(rig).app([re.compile(r"orders\..+"), "odd*"])
    with pytest.raises(ConfigError, match="is a pattern"):
        await app.pause(typed)
    with pytest.raises(ConfigError, match="is a pattern"):
        await app.count_parked(typed)
    await app.pause("orders.eu")
    await app.pause("odd*")
    assert [order.subject for order in await app.orders()] == ["odd*", "orders.eu"]


@virtual
@pytest.mark.parametrize("tenant", [b"a", enum.Enum("Shop", {"ACME": "a"}).ACME])
async def test_a_tenant_is_named_as_a_selector_would_name_it(rig, tenant):
    async with Team(rig, tenant="header:tenant") as team:
        source = await team.source()
        worker = await team.start()
        await worker.pause(source, tenant=tenant)
        await rig.produce(source, of_tenant(b"a", 3))
        await asyncio.sleep(1)
        assert team.count() == 0


@virtual
async def test_a_private_adaptive_limit_cannot_be_raised_either(rig):
    app = App(rig.broker(), group=rig.group)

    @app.handler("emails", max_concurrency=10)
    async def email(body: bytes): ...

    @app.handler("orders", max_concurrency=10, uses=app.dependency("db"))
    async def ship(body: bytes): ...

    with pytest.raises(ConfigError, match=r"max_concurrency of 10\. An order can only lower"):
        await app.limit("handler:email", concurrency=50)
    await app.limit("handler:email", concurrency=5)
    await app.limit("handler:ship", concurrency=50)
    assert [order.concurrency for order in await app.orders()] == [5, 50]


async def kept_orders(app):
    async with app.connected() as broker, aclosing(broker.listen()) as heard:
        keys = []
        while key := (await anext(heard))[0]:
            keys.append(key)
        return keys


async def test_expired_orders_leave_room_for_live_ones(monkeypatch):
    monkeypatch.setattr("tidegate.operations.orders._MOST", 1)
    book = OrderBook()
    for order in (
        Order(id="a", kind="pause", subject="s", issued=1, until=2),
        Order.unpack(STORED["order/level"]),
    ):
        book.hear(order.key, order.pack())
    assert [order.kind for order in book] == ["level"]


@virtual
async def test_a_change_erases_orders_that_ended_long_ago(rig):
    async with Team(rig) as team:
        source, app = await team.source(), team.app()
        await app.pause(source, duration="1min")
        await asyncio.sleep(4000)
        await app.limit("db", rate=1, duration="1s")
        await app.hold_level("elevated")
        assert sorted(await kept_orders(app)) == ["order/level", "order/rate/db"]


def set_clock(monkeypatch, ahead):
    """For operators. Workers that run already keep the clock that they have."""

    def shifted():
        clock = running_clock()
        return clock._replace(wall=lambda: clock.wall() + ahead)

    monkeypatch.setattr("tidegate.operations.desk.running_clock", shifted)
    monkeypatch.setattr("tidegate.operations.orders.running_clock", shifted)


@virtual
async def test_a_fast_clock_erases_no_order_that_a_worker_obeys(rig, monkeypatch):
    async with Team(rig) as team:
        source, operator = await team.source(), team.app()
        await team.start()
        await operator.pause(source, duration="30min")
        set_clock(monkeypatch, 2 * 3600)
        await operator.limit("db", rate=100)
        await rig.produce(source, numbered(1))
        await asyncio.sleep(5)
        assert team.count() == 0


@virtual
@pytest.mark.parametrize("ahead", [-3600, 0, 3600])
async def test_an_operator_is_told_when_the_clocks_differ(rig, monkeypatch, caplog, ahead):
    async with Team(rig) as team:
        source = await team.source()
        await team.start()
        set_clock(monkeypatch, ahead)
        await team.app().pause(source, duration="30min")
        assert ("The clocks differ" in caplog.text) == bool(ahead)


@virtual
async def test_a_renewal_that_crosses_the_erasure_stands(rig):
    async with Team(rig) as team:
        source, app = await team.source(), team.app()
        (old,) = (await app.pause(source, duration="1min")).given
        await asyncio.sleep(4000)
        renewal, broker = old.model_copy(update={"id": "new", "until": None}), team.brokers[app]
        broadcast = broker.broadcast

        async def crossed(key, value, *, keep):
            if value is None:
                await broadcast(key, renewal.pack(), keep=True)
            await broadcast(key, value, keep=keep)

        broker.broadcast = crossed
        await app.hold_level("elevated")
        assert renewal in await app.orders()


@virtual
async def test_auto_takes_no_duration(rig):
    async with Team(rig) as team:
        await team.source()
        with pytest.raises(ConfigError, match="takes no duration"):
            await team.app().hold_level("auto", duration="1h")


async def pause_tenants(rig, source, tenants):
    """Stores the orders, without waiting for a receipt for each."""
    broker = await rig.connect()
    for tenant in tenants:
        for key, order in new_order("pause", None, subject=source, tenant=tenant).items():
            await broker.broadcast(key, order.pack(), keep=True)


@virtual
async def test_standing_orders_do_not_swell_the_answers_to_top_and_why(rig):
    async with Team(rig, tenant="header:tenant") as team:
        source = await team.source()
        await pause_tenants(rig, source, (f"{number:01000}" for number in range(1000)))
        worker = await team.start()
        assert len((await worker.workers()).answers) == 1
        assert len((await worker.why(source)).workers) == 1


@virtual
async def test_tenant_pauses_leave_room_for_other_orders(rig, monkeypatch):
    monkeypatch.setattr("tidegate.operations.desk._MOST_WITH_TENANTS", 3)
    async with Team(rig, tenant="header:tenant") as team:
        source = await team.source()
        await pause_tenants(rig, source, "abc")
        worker = await team.start()
        with pytest.raises(ConfigError, match="no more tenants can be paused"):
            await worker.pause(source, tenant="d")
        assert (await worker.pause(source, tenant="a", duration="1h")).obeyed
        assert (await worker.pause(source)).obeyed
        assert len(await worker.orders()) == 4


async def test_tenant_pauses_do_not_push_the_tables_of_top_off_the_screen():
    orders = [Order(id="a", kind="pause", subject="s", tenant=str(each), issued=1) for each in range(2000)]
    orders.append(Order.unpack(STORED["order/rate/db"]))
    lines = [str(line) for line in fleet_view("g", RollCall([], []), orders).renderables]
    assert len(lines) == 11
    assert "limit 'db'" in lines[1]
    assert "1,992 more tenant pauses" in lines[-1]
