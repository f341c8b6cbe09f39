"""Request latency as a signal, and the work that yields to it."""

import asyncio
import itertools

import pytest

from tests.engine.tools import Gauge, now, until
from tidegate import App, Level
from tidegate.asgi import Gate
from tidegate.testing import Harness

from .tools import application, request, traffic


def visitors(web, *paths, **options):
    return [lambda path=path: request(web, path, **options) for path in paths]


async def highest_level(app, seconds):
    levels = []
    for _ in range(seconds * 2):
        await asyncio.sleep(0.5)
        levels.append(app.level)
    return max(levels)


@pytest.mark.parametrize("shared", [False, True])
async def test_background_consumption_stops_while_requests_are_slow_and_then_returns(app, shared):
    uses = [app.dependency("db")] if shared else []
    gate, latency, done = Gate(app, uses=uses), 0.02, {"reindex": 0, "payments": 0, "mail": 0}
    web = gate.middleware(application(lambda path: asyncio.sleep(latency)))

    async def handle(body: str):
        await asyncio.sleep(0.1)
        done[body] += 1

    app.handler("reindex", priority="background", uses=uses, max_concurrency=2, name="reindex")(handle)
    app.handler("payments", priority="urgent", uses=uses, max_concurrency=2, name="payments")(handle)
    app.handler("mail", priority="background", max_concurrency=2, name="mail")(handle)

    # Fixed limits, so that the rates show the policy and not the limits' probes.
    names = [*app.dependencies, *(f"handler:{name}" for name in done)]
    app.configure(dependencies={name: {"adaptive": False} for name in names})

    async def handled_in_five_seconds():
        before = dict(done)
        await asyncio.sleep(5)
        return pytest.approx([done[source] - before[source] for source in done], rel=0.15)

    async with Harness(app) as harness, traffic(*visitors(web, "/a", "/b")):
        for source, _ in itertools.product(done, range(1200)):
            harness.put(source, source)
        await harness.advance(5)
        assert await handled_in_five_seconds() == [100, 100, 100]
        latency = 0.2
        await until(lambda: app.level == Level.DEGRADED, 4)
        await harness.advance(1)
        assert "request_latency" in app.governor().cause(["db"] if shared else [])
        # Once the gate knows what the requests use, handlers that do not use it are left alone.
        assert await handled_in_five_seconds() == [0, 100, 100 if shared else 0]
        latency = 0.02
        await until(lambda: app.level == Level.NORMAL, 10)
        await harness.advance(1)
        assert await handled_in_five_seconds() == [100, 100, 100]
    assert set(gate.counts) == {"admitted"}


async def test_requests_get_back_a_database_that_a_backlog_has_filled(app):
    """Nothing tells the app of the database: the requests' latency is the only sign."""
    pool, waits, gate = asyncio.Semaphore(4), [], Gate(app)

    async def query(_=None):
        async with pool:
            await asyncio.sleep(0.05)

    @app.handler(
        "reindex", priority="background", uses=app.dependency("fixed", adaptive=False, max_concurrency=40)
    )
    async def reindex(body: bytes):
        await query()

    web = gate.middleware(application(query))

    async def visit():
        began = now()
        await request(web, "/")
        waits.append(now() - began)

    async with Harness(app) as harness, traffic(visit):
        await harness.advance(10)
        for _ in range(500):
            harness.put("reindex", b"x")
        await until(lambda: max(waits) > 0.4, 3)
        await until(lambda: max(waits[-10:]) < 0.1, 6)
        assert harness.pending("reindex") > 100
        await until(lambda: not harness.pending("reindex"), 200)


async def test_one_endpoint_that_is_slow_or_turns_slow_is_not_overload(app, gate):
    latency = {"/a": 0.02, "/b": 0.02, "/export": 3}
    web = gate.middleware(application(lambda path: asyncio.sleep(latency[path])))
    async with Harness(app) as harness, traffic(*visitors(web, "/a", "/b"), every=0.1):
        await harness.advance(5)
        async with traffic(*visitors(web, "/export", "/export", "/export"), every=0.1):
            assert await highest_level(app, 6) == Level.NORMAL
            latency["/b"] = 1
            assert await highest_level(app, 6) == Level.NORMAL
            latency["/a"] = 1
            assert await highest_level(app, 6) >= Level.DEGRADED


@pytest.mark.parametrize("cause", ["stream", "upload", "long poll", "not found"])
async def test_time_that_is_not_the_services_is_not_overload(app, gate, cause):
    gate.route("/*", measured=cause != "long poll")
    slow = 0

    async def serve(scope, receive, send):
        await receive()
        await asyncio.sleep(0.02 + slow * (cause in ("long poll", "not found")))
        status = 404 if cause == "not found" and slow else 200
        await send({"type": "http.response.start", "status": status, "headers": []})
        await asyncio.sleep(slow * (cause == "stream"))
        await send({"type": "http.response.body", "body": b""})

    web = gate.middleware(serve)
    async with Harness(app) as harness, traffic(lambda: request(web, "/", upload=slow * (cause == "upload"))):
        await harness.advance(5)
        slow = 2
        assert await highest_level(app, 6) == Level.NORMAL


async def test_requests_that_time_out_into_errors_count_and_the_level_ends_with_the_traffic(app, gate):
    failing = False

    async def serve(scope, receive, send):
        await application(lambda _: asyncio.sleep(1 if failing else 0.1), 504 if failing else 200)(
            scope, receive, send
        )

    async with Harness(app) as harness:
        async with traffic(*visitors(gate.middleware(serve), "/")):
            await harness.advance(5)
            failing = True
            await until(lambda: app.level == Level.DEGRADED, 5)
        await until(lambda: app.level == Level.NORMAL, 20)


async def test_endless_paths_take_bounded_memory(app, gate):
    web = gate.middleware(application())
    async with Harness(app):
        for number in range(3000):
            await request(web, f"/page{number}")
    assert len(gate._latencies._endpoints) == len(gate._latencies._by_shape) == 1024


async def test_a_job_runs_at_full_speed_then_half_then_waits_and_resumes(app, gate):
    steps = 0

    async def job():
        nonlocal steps
        while True:
            await gate.wait("background")
            await asyncio.sleep(0.1)
            steps += 1

    async with Harness(app) as harness:
        task, found = asyncio.create_task(job()), []
        for level in ("normal", "elevated", "degraded", "normal"):
            harness.force_level(level)
            steps = 0
            await harness.advance(10)
            await gate.wait("urgent")
            found.append(steps)
        task.cancel()
    assert found == pytest.approx([100, 50, 0, 100], abs=2)


async def test_reduced_jobs_fill_half_of_their_dependency(app, gate):
    db, inside = app.dependency("db", max_concurrency=8, adaptive=False), Gauge()

    async def job():
        await gate.wait("background", uses=db)
        async with db.call(priority="background"):
            with inside:
                await asyncio.sleep(1)

    async with Harness(app) as harness:
        harness.force_level("elevated")
        await asyncio.gather(*(job() for _ in range(20)))
    assert inside.peak == 4


async def test_a_worker_elsewhere_in_the_group_yields_too(app):
    gate, latency = Gate(app, uses=app.dependency("db")), 0.02
    web = gate.middleware(application(lambda path: asyncio.sleep(latency)))
    worker = App(group="test")

    @worker.handler("reindex", priority="background", uses=worker.dependency("db"), max_concurrency=1)
    async def reindex(body: bytes):
        await asyncio.sleep(0.1)

    async with Harness(app) as harness, worker.running(broker=harness.broker.twin()):
        for _ in range(500):
            harness.broker.append("reindex", b"x")
        (route,) = worker.engine.routes
        async with traffic(*visitors(web, "/")):
            await harness.advance(5)
            assert route.handled
            latency = 0.2
            await until(lambda: route.paused == "level", 6)
            latency = 0.02
            await until(lambda: not route.paused, 10)
