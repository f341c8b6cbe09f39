"""A replay handles its range, resumes by name, and yields to live work."""

import asyncio
import random
from collections import Counter
from contextlib import nullcontext
from statistics import fmean

import pytest

from tests.rigs import Record, eventually, on
from tidegate import App, ConfigError, Defer, Park, TidegateError
from tidegate.broker import Replay
from tidegate.clock import running_clock

from .support import Team, now, numbered, virtual


def replayed(team):
    return sorted(int(call.body) for call in team.calls if call.is_replay)


async def test_a_replay_does_not_drain_another_handlers_source():
    app = App("memory://", group="shop")

    @app.handler("orders")
    async def order(body: bytes): ...

    @app.handler("refunds")
    async def refund(body: bytes): ...

    with pytest.raises(ConfigError, match="'refunds' is a source of 'refund'"):
        await app.replay("orders", queue="refunds")


@on("memory", "kafka", "rabbitmq")
async def test_a_replay_retries_parks_and_ends_without_moving_the_group(rig):
    tries = Counter()

    async def work(message, ctx):
        tries[message.body] += 1
        if message.body == b"3":
            raise Park("no")
        if message.body == b"4" and tries[b"4"] == 1:
            raise Defer(after=1)

    async with Team(rig) as team:
        source, team.work = await team.source(2), work
        queue = None if rig.partitioned else await rig.source()
        await rig.produce(source, numbered(50))
        if queue:
            await rig.produce(queue, numbered(50))
        app = team.app()
        report = await app.replay(source, queue=queue)
        assert (report.total, report.handled, report.parked, report.deferred) == (50, 49, 1, 1)
        assert replayed(team) == sorted([*range(50), 4])
        assert await rig.unsettled(source) == 50
        assert [each.message.body async for each in app.parked(source)] == [b"3"]


@virtual
async def test_the_range_is_exact_and_fixed_at_the_start(rig):
    async with Team(rig) as team:
        source, wall = await team.source(), running_clock().wall()
        await rig.produce(source, [Record(b"%d" % n, timestamp=wall - 3600 * (10 - n)) for n in range(10)])
        plan = await team.app().plan_replay(source, since="4h 30m", until="90m")
        assert (plan.total, team.calls) == (3, [])
        await team.app().replay(plan)
        await team.app().replay(source, offsets="0:1-2")
        assert replayed(team) == [1, 2, 6, 7, 8]

        team.work = lambda *_: rig.produce(source, [b"-1"])
        assert (await team.app().replay(source)).handled == 10


@virtual
@pytest.mark.parametrize("killed", [False, True])
async def test_the_name_alone_resumes_a_replay(rig, killed):
    async with Team(rig) as team:
        source = await team.source()
        await rig.produce(source, numbered(1000))
        first, reports = team.app(), []
        run = first.replay(source, offsets="0:100-399", name="fix", rate="50/s", on_progress=reports.append)
        task = asyncio.create_task(run)
        await asyncio.sleep(1)
        with pytest.raises(TidegateError, match="running already"):
            await team.app().replay(source, name="fix")
        assert await team.rate(2) == pytest.approx(50, rel=0.05)
        if killed:
            await rig.crash(team.brokers[first])
        task.cancel()
        await asyncio.wait([task])
        assert not reports[-1].complete

        with pytest.raises(ConfigError, match="has another range"):
            await team.app().replay(source, since="1h", name="fix")
        report = await team.app().replay(source, name="fix")
        assert (report.total, report.complete) == (300, True)
        assert report.handled / report.seconds < 55, "it keeps its rate"
        assert set(replayed(team)) == set(range(100, 400))
        assert len(replayed(team)) <= 300 + 2 * killed
        assert (await team.app().plan_replay(source, name="fix")).complete
        assert (await team.app().replay(source, offsets="0:100-399", name="fix")).handled == 0


@virtual
async def test_the_stored_form_of_a_replay_is_pinned(rig):
    team = Team(rig)
    source, broker = await team.source(), await rig.connect()
    stored = b'{"format":1,"asked":"since=2h","since":5.0,"offsets":{"0":[1,9]},"queue":"old","total":8}'
    await broker.broadcast(f"replay/{source}/fix", stored, keep=True)
    plan = await team.app().plan_replay(source, since="2h", name="fix")
    assert (plan.range, plan.total) == (Replay("fix", 5.0, None, {0: range(1, 9)}, "old"), 8)

    await broker.broadcast(f"replay/{source}/fix", stored.replace(b":1,", b":2,"), keep=True)
    with pytest.raises(ConfigError, match="damaged or newer"):
        await team.app().plan_replay(source, name="fix")


@virtual
async def test_a_replay_stands_aside_while_live_workers_are_behind(rig):
    async with Team(rig, {"max_concurrency": 4, "adaptive": False}) as team:
        source, backlog = await team.source(), await rig.source()
        team.work = lambda *_: asyncio.sleep(0.1)
        await rig.produce(backlog, numbered(600))
        await team.start()
        reports = []
        task = asyncio.create_task(team.app().replay(source, queue=backlog, on_progress=reports.append))
        assert await team.rate(2, is_replay=True) >= 35
        await rig.produce(source, numbered(600))
        await asyncio.sleep(3)
        assert await team.rate(2, is_replay=True) <= 21
        await asyncio.sleep(2)
        assert await team.rate(5, is_replay=True) == 0
        assert "the live workers are behind" in reports[-1].waiting
        await eventually(lambda: team.count(is_replay=False) == 600)
        await asyncio.sleep(6)
        assert await team.rate(1, is_replay=True) >= 35
        assert (await task).handled == 600


@virtual
async def test_live_calls_hardly_queue_behind_a_replay(rig):
    slots, waits = asyncio.Semaphore(16), []

    async def work(message, ctx):
        began = now()
        async with slots:
            waits.extend([] if ctx.is_replay else [now() - began])
            await asyncio.sleep(0.1 * chance.uniform(0.75, 1.25))

    async with Team(rig) as team:
        source, backlog, team.work, chance = await team.source(), await rig.source(), work, random.Random(1)
        await rig.produce(backlog, numbered(3000))
        await team.start()
        task = asyncio.create_task(team.app().replay(source, queue=backlog))
        while not task.done():
            await rig.produce(source, numbered(1))
            await asyncio.sleep(chance.expovariate(30))
        assert fmean(waits) < 0.02
        assert team.count(now() - 10, is_replay=True) / 10 > 0.7 * 130


@virtual
async def test_a_replay_has_what_live_work_leaves_of_the_group_wide_rate(rig):
    async with Team(rig, {"rate": "100/s"}) as team:
        source, backlog = await team.source(), await rig.source()
        await rig.produce(backlog, numbered(1000))
        await team.start()
        began = now()
        task = asyncio.create_task(team.app().replay(source, queue=backlog))
        for _ in range(200):
            await rig.produce(source, numbered(1))
            await asyncio.sleep(0.04)
        assert team.count(is_replay=False) == 200
        assert team.count(now() - 5, is_replay=True) / 5 >= 0.7 * 75
        await task
        assert team.windows(began)[1] <= 103


@virtual
async def test_a_pause_holds_a_replay_too(rig):
    async with Team(rig) as team:
        source = await team.source()
        await rig.produce(source, numbered(5))
        await team.app().pause(source, duration=20)
        task = asyncio.create_task(team.app().replay(source))
        assert await team.rate(15) == 0
        assert (await task).handled == 5


@virtual
async def test_no_costly_message_is_left_behind(rig):
    async with Team(rig, max_cost=10) as team:
        source = await team.source()
        await rig.produce(source, [b"1" * 100] * 5)
        app = team.app()
        app.signal("pool", lambda: 2, dependency=app.dependencies["db"], degraded=1)
        assert (await app.replay(source, rate=2)).handled == 5


@on("memory")
@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"since": "1h", "until": "2h"}, "since is after until"),
        ({"since": "2999-01-01"}, "in the future"),
        ({"name": "fxi"}, "no replay 'fxi' .* to resume"),
        ({"name": "a.b"}, "name has 1 to 50"),
        ({"name": " "}, "name has 1 to 50"),
        ({"queue": ""}, "queue: expected"),
        ({"offsets": {}}, "offsets: expected a range"),
        ({"rate": "fast"}, "rate: expected"),
    ],
)
async def test_a_bad_replay_is_refused(rig, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        await Team(rig).app(["orders"]).replay("orders", **options)


@virtual
async def test_a_replay_opens_only_a_port_of_its_own(rig, monkeypatch):
    opened = []
    monkeypatch.setattr(
        "tidegate.telemetry.server.Port", lambda _, *address: nullcontext(opened.append(address))
    )
    async with Team(rig) as team:
        source, app = await team.source(), team.app()
        await rig.produce(source, numbered(1))
        app.configure(metrics=9464)
        await app.replay(source)
        await app.replay(source, metrics="127.0.0.1:9465")
    assert opened == [("127.0.0.1", 9465)]


@pytest.mark.parametrize("rig_kind", ["kafka", pytest.param("rabbitmq", marks=pytest.mark.soak)])
async def test_progress_goes_on_over_a_slow_link_and_says_what_it_waits_for(rig):
    source, proxy, notes = await rig.source(), await rig.proxy(100_000), []
    queue = None if rig.partitioned else await rig.source()
    await rig.produce(queue or source, [random.randbytes(180_000)])
    app = App(rig.broker(proxy.url), group=rig.group)

    @app.handler(source)
    async def handle(body: bytes): ...

    await app.replay(source, queue=queue, on_progress=lambda report: notes.append(report.waiting))
    assert notes.count("Waiting for messages to arrive from the broker.") >= 2, notes
