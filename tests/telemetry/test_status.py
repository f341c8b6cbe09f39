"""The snapshot, on a virtual clock."""

import asyncio
import math

import pytest

from tests.rigs.waiting import eventually
from tests.telemetry.support import forever
from tidegate import Defer, Level, Park
from tidegate.clock import running_clock
from tidegate.errors import BrokerError
from tidegate.telemetry.snapshot import Status
from tidegate.telemetry.status import HEAVIEST, fresh, status

pytestmark = pytest.mark.looptime(noop_cycles=0)


def source(app):
    return status(app.engine).sources[0]


async def test_every_outcome_is_counted_and_the_snapshot_survives_json(app, memory):
    deferred = []
    app.signal("odd", lambda: -math.inf, elevated=1)

    @app.handler("s")
    async def handle(body: int):
        if body == 1:
            raise Park
        if body == 2 and not deferred:
            deferred.append(body)
            raise Defer(0.1)

    for body in b"0", b"1", b"2", b"not a number":
        memory.append("s", body)
    async with app.running():
        await asyncio.sleep(3)
        now = await fresh(app.engine)
    (seen,) = now.sources
    assert (seen.offered, seen.admitted, seen.handled, seen.held, seen.backlog) == (4, 5, 2, 0, 0)
    assert (seen.deferred, seen.parked) == ({"requested": 1}, {"rejected": 1, "invalid": 1})
    assert Status.model_validate_json(now.model_dump_json()) == now


async def test_a_level_names_its_cause_and_what_it_paused(app, memory):
    db = app.dependency("db", max_concurrency=2)
    app.signal("pool", lambda: 2, dependency=db, degraded=1)
    for priority in "urgent", "background":
        app.handler(priority, priority=priority, uses=db, name=priority)(forever)
        memory.append(priority, b"")
    async with app.running():
        await asyncio.sleep(2)
        now = status(app.engine)
    assert (now.level, now.cause) == (Level.NORMAL, "")
    assert (now.dependencies[0].level, now.dependencies[0].signals["pool"]) == (Level.DEGRADED, 2)
    assert [(one.handlers[0].paused, one.handlers[0].cause) for one in now.sources] == [
        (None, "db: pool"),
        ("level", "db: pool"),
    ]


@pytest.mark.parametrize(
    ("tenant", "paused", "held_back"), [(None, "breaker", {}), ("header:t", None, {"acme": "breaker"})]
)
async def test_an_open_breaker_shows(app, memory, tenant, paused, held_back):
    @app.handler("s", tenant=tenant)
    async def handle(body: bytes):
        raise OSError

    for _ in range(100):
        memory.append("s", b"", headers=[("t", b"acme")])
    async with app.running():
        await asyncio.sleep(3)
        (handler,) = source(app).handlers
    assert (handler.paused, handler.held_back) == (paused, held_back)


@pytest.mark.parametrize(("offset", "age"), [(3600, 2), (-3600, 3602)])
async def test_queue_age_is_never_less_than_the_wait_here(app, memory, offset, age):
    app.handler("s", max_concurrency=1)(forever)
    for _ in range(2):
        memory.append("s", b"", timestamp=running_clock().wall() + offset)
    async with app.running():
        await asyncio.sleep(2)
        assert source(app).queue_age == pytest.approx(age, abs=0.2)


async def test_a_flood_that_was_set_aside_still_counts(app, memory):
    @app.handler("s", tenant="header:t", max_concurrency=2)
    async def handle(body: bytes):
        await asyncio.sleep(0.1)

    for tenant in [b"flood"] * 3000 + [b"%d" % number for number in range(200)]:
        memory.append("s", b"", headers=[("t", tenant)])
    async with app.running():
        await eventually(lambda: source(app).offered > 3020)
        await asyncio.sleep(3)
        seen = (await fresh(app.engine)).sources[0]
        await asyncio.sleep(3)
        assert source(app).rate == pytest.approx(20, rel=0.15)
    assert seen.backlog + seen.held + seen.handled == 3200
    assert len(seen.tenants) == HEAVIEST
    assert seen.tenants[0].name == "flood"
    assert seen.tenants[0].set_aside == seen.set_aside > 1000


async def test_the_broker_is_asked_only_for_a_reader_and_rarely_when_idle(app):
    app.handler("s")(forever)
    asked = []

    async def backlog():
        asked.append(True)
        return 0

    async with app.running():
        app.engine.intakes["s"].subscription.backlog = backlog
        await asyncio.sleep(30)
        assert not asked
        for _ in range(50):
            await asyncio.sleep(1)
            await fresh(app.engine)
    assert len(asked) == 1


@pytest.mark.parametrize("hangs", [False, True])
async def test_a_backlog_that_cannot_be_read_is_unknown_until_it_can(app, memory, hangs):
    app.handler("s", max_concurrency=1)(forever)
    for _ in range(20_000):
        memory.append("s", b"")

    async def broken():
        if hangs:
            await asyncio.Event().wait()
        raise BrokerError("down")

    async with app.running():
        await eventually(lambda: source(app).backlog)
        subscription = app.engine.intakes["s"].subscription
        subscription.backlog = broken
        await eventually(lambda: source(app).backlog is None)
        del subscription.backlog
        await eventually(lambda: source(app).backlog)
