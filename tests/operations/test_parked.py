"""Choosing, redriving and purging parked messages."""

import asyncio
import time

import pytest
from pydantic import BaseModel, Field
from tenacity import wait_fixed

from tests.rigs import Record, eventually, on
from tidegate import App, ConfigError, Park, Retry
from tidegate.cli.filters import _filters
from tidegate.cli.parked import _survey
from tidegate.operations.parked import OTHER
from tidegate.testing import Harness

from .support import Team, now, numbered, of_tenant, virtual


async def reject(message, ctx):
    raise Park(f"No Stock {message.body.decode()}")


async def parked_team(team, records):
    """Parks the records, and leaves a worker running that would now handle them."""
    source, team.work = await team.source(), reject
    worker = await team.start()
    await team.rig.produce(source, records)
    counts = worker.engine.intakes[source].tally.counts
    await eventually(lambda: counts.total() == len(records), "the parking")
    del team.work
    team.calls.clear()
    return source, worker


async def bodies(app, source, **filters):
    return [int(each.message.body) async for each in app.parked(source, **filters)]


@on("memory", "kafka", "rabbitmq")
async def test_only_the_chosen_are_redriven_or_purged(rig, caplog):
    async with Team(rig, tenant="header:tenant") as team:
        records = [Record(b"%d" % n, headers=[("tenant", b"t%d" % (n % 3))]) for n in range(30)]
        source, _ = await parked_team(team, records)
        operator = team.app()
        async with operator.connected():
            assert await operator.redrive(source, tenant="t0") == 10
            assert await operator.purge(source, headers={"tenant": "t1"}, limit=4) == 4
            assert await operator.count_parked(source, by="tenant") == {"t1": 6, "t2": 10}
        await eventually(lambda: team.count() == 10, "the redriven messages")
        assert sorted(int(call.body) for call in team.calls) == list(range(0, 30, 3))
        assert "Purged 4 parked messages" in caplog.text


@on("memory", "kafka")
async def test_a_waiting_redrive_leaves_out_what_was_purged_meanwhile(rig):
    async with Team(rig) as team:
        source, worker = await parked_team(team, numbered(30))
        await worker.pause(source)
        notes = []
        redrive = asyncio.create_task(team.app().redrive(source, on_progress=notes.append))
        await eventually(lambda: notes, "the redrive to wait")
        assert await team.app().purge(source, limit=25) == 25
        await worker.resume(source)
        await redrive
        await eventually(lambda: team.count() >= 5, "the redriven messages")
        await asyncio.sleep(0.5)
        assert team.count() == 5
        assert await bodies(worker, source) == []


@virtual
async def test_filters_all_apply(rig):
    async with Team(rig) as team:
        source, app = await parked_team(team, [Record(b"%d" % n, key=b"k%d" % (n % 2)) for n in range(12)])
        await asyncio.sleep(10)
        (third,) = [each.id async for each in app.parked(source, error="stock 2")]
        assert await bodies(app, source, ids=[third, "none"]) == [2]
        assert await bodies(app, source, ids=[]) == []
        assert await bodies(app, source, contains="1", key="k1") == [1, 11]
        assert await bodies(app, source, reason=" Rejected", until="5s", limit=2) == [0, 1]
        assert await bodies(app, source, reason="exhausted") == []
        assert await bodies(app, source, since="5s") == []


@virtual
async def test_counting_by_error_is_bounded(rig):
    async with Team(rig) as team:
        source, app = await parked_team(team, numbered(1100))
        counts = await app.count_parked(source, by="error")
        assert (len(counts), counts[OTHER], counts.total()) == (1001, 100, 1100)


@virtual
async def test_a_tenant_in_the_body_is_found_even_if_the_body_is_invalid(rig):
    class Charge(BaseModel):
        shop: str = Field(alias="shopId")
        cents: int

    app = App(rig.broker(), group=rig.group)

    @app.handler("charges", tenant="body:shopId")
    async def charge(body: Charge):
        raise Park("no")

    await rig.produce("charges", [b'{"shopId":"a","cents":1}', b'{"shopId":"a"}', b"{"])
    async with app.running():
        await asyncio.sleep(10)
    assert await app.count_parked("charges", by="tenant") == {"a": 2, "": 1}


@virtual
async def test_an_interrupted_redrive_goes_on_without_loss_or_repeat(rig):
    async with Team(rig) as team:
        source, _ = await parked_team(team, numbered(200))
        task = asyncio.create_task(team.app().redrive(source, rate="20/s"))
        assert await team.rate(5) == pytest.approx(20, rel=0.05)
        task.cancel()
        await asyncio.wait([task])
        await team.app().redrive(source)
        await asyncio.sleep(2)
        assert sorted(int(call.body) for call in team.calls) == list(range(200))


@virtual
async def test_a_redrive_keeps_to_the_workers_pace_and_waits_out_a_pause(rig):
    async with Team(rig, {"max_concurrency": 2}) as team:
        source, worker = await parked_team(team, numbered(600))
        team.work = lambda *_: asyncio.sleep(0.04)
        notes, began = [], now()
        await worker.pause(source, duration=5)
        task = asyncio.create_task(team.app().redrive(source, on_progress=notes.append))
        await asyncio.sleep(4)
        assert notes[-1].done == 0
        assert "operator" in notes[-1].waiting
        while not task.done():
            assert notes[-1].done - team.count() <= 50
            await asyncio.sleep(0.1)
        assert now() - began < 5 + 1.5 * 600 / 50


@virtual
async def test_one_workers_retry_does_not_hide_anothers_limit_from_a_redrive(rig):
    async def work(message, ctx):
        await asyncio.sleep(0.1)
        if message.body == b"bad":
            raise OSError

    async with Team(rig, {"max_concurrency": 2}, order_by="key", retry=Retry(wait=wait_fixed(600))) as team:
        source, team.work = await team.source(2), reject
        # Keyless records take the partitions by turns, so every other one is parked from the same.
        await rig.produce(source, numbered(600))
        worker = await team.start()
        await team.start()
        await asyncio.sleep(10)
        team.work = work
        await rig.produce(source, [Record(b"bad", key=key) for key in (b"0", b"4")])
        await asyncio.sleep(1)
        team.calls.clear()
        notes, odd = [], [each.id async for each in worker.parked(source) if int(each.message.body) % 2]
        task = asyncio.create_task(team.app().redrive(source, ids=odd, on_progress=notes.append))
        await asyncio.sleep(2)
        found = (await worker.why(source)).workers.values()
        assert {each.reason for each in found} == {"retry", "concurrency"}
        assert notes[-1].done - team.count() <= 50
        await task


@virtual
async def test_a_redrive_needs_no_worker(rig, caplog):
    async with Team(rig) as team:
        source, worker = await parked_team(team, numbered(30))
        await team.stop(worker)
        assert await team.app().redrive(source) == 30
        assert "will wait for one" in caplog.text
        await team.start()
        await eventually(lambda: team.count() == 30)


@on("memory")
@pytest.mark.parametrize(
    ("filters", "complaint"),
    [
        ({"reason": "exausted"}, "did you mean 'exhausted'"),
        ({"tennant": "a"}, "did you mean 'tenant'"),
        ({"tenant": "a"}, "has no tenant="),
        ({"error": ""}, "would match every message"),
        ({"contains": ""}, "would match every message"),
        ({"limit": 0}, "expected 1 or more"),
    ],
)
async def test_a_bad_filter_purges_nothing(rig, filters, complaint):
    with pytest.raises(ConfigError, match=complaint):
        await Team(rig).app(["orders"]).purge("orders", **filters)


@virtual
async def test_a_tenant_is_redriven_while_another_is_held_back(rig):
    async with Team(rig, tenant="header:tenant") as team:
        source, app = await parked_team(team, of_tenant(b"b", 30))
        await app.pause(source, tenant="a")
        await rig.produce(source, of_tenant(b"a", 5))
        await asyncio.sleep(1)
        assert await asyncio.wait_for(app.redrive(source, tenant="b"), 10) == 30


class Sale(BaseModel):
    shop: str = Field(alias="shopId")
    cents: int


class Refund(BaseModel):
    shop: str = Field(alias="merchant")


async def test_a_tenant_is_found_under_any_handlers_alias():
    app = App("memory://", group="test")

    @app.handler("s", tenant="body:shop", route_by="header:type", when="sale")
    async def sale(body: Sale): ...

    @app.handler("s", tenant="body:shop", route_by="header:type", when="refund")
    async def refund(body: Refund):
        raise Park("no")

    async with Harness(app) as harness:
        await harness.send("s", {"shopId": "a", "cents": "many"}, headers={"type": "sale"})
        await harness.send("s", {"merchant": "b"}, headers={"type": "refund"})
        assert await app.count_parked("s", by="tenant") == {"a": 1, "b": 1}
        assert await app.count_parked("s", tenant="a") == {"invalid": 1}


@virtual
async def test_the_commands_take_dates_far_from_now(rig):
    async with Team(rig) as team:
        source, app = await parked_team(team, numbered(2))
        assert await bodies(app, source, **_filters(since="2000-01-01", until="2099-01-01")) == [0, 1]


@on("rabbitmq")
@pytest.mark.parametrize("ahead", [60, 1e8])
async def test_a_purge_takes_what_was_counted_though_a_fast_clock_parked_it(rig, monkeypatch, ahead):
    async with Team(rig) as team:
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda real=time.time: real() + ahead)
            source, worker = await parked_team(team, numbered(1))
        operator, filters = team.app(), _filters()
        await _survey(operator, source, filters)
        team.work = reject
        await rig.produce(source, numbered(1, first=1))
        await eventually(lambda: worker.engine.intakes[source].tally.counts.total() == 2, "the parking")
        assert await operator.purge(source, **filters) == 1
        assert await bodies(operator, source) == [1]
