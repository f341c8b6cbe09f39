"""The gate in front of FastAPI."""

import asyncio
from contextlib import suppress

import httpx
import pytest
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from tests.engine.tools import until
from tidegate import Level, Overloaded
from tidegate.testing import Harness

from .tools import traffic


@pytest.fixture
def api():
    return FastAPI()


@pytest.fixture(params=["added", "wrapped"])
async def client(request, api, gate):
    if request.param == "added":
        api.add_middleware(gate.middleware)
    transport = httpx.ASGITransport(api if request.param == "added" else gate.middleware(api))
    async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
        yield client


async def test_a_refusal_is_a_problem_with_a_spread_out_retry_after(app, client):
    async with Harness(app) as harness:
        harness.force_level("critical")
        answers = [await client.get("/") for _ in range(40)]
    assert (answers[0].status_code, answers[0].headers["content-type"]) == (503, "application/problem+json")
    assert answers[0].json() == {
        "type": "about:blank",
        "title": "Service Unavailable",
        "status": 503,
        "detail": "The service is overloaded, and is putting other requests first.",
        "reason": "level",
    }
    waits = {int(answer.headers["retry-after"]) for answer in answers}
    assert len(waits) > 1
    assert waits <= set(range(4, 13))


@pytest.mark.filterwarnings("ignore:The `root_path` parameter is deprecated")
async def test_routes_leave_out_the_root_path_of_fastapi(app, gate):
    gate.route("/report", priority="optional")
    transport = httpx.ASGITransport(gate.middleware(FastAPI(root_path="/v1")))
    async with Harness(app) as harness, httpx.AsyncClient(transport=transport, base_url="http://t") as client:
        harness.force_level("degraded")
        codes = [(await client.get(path)).status_code for path in ("/v1/report", "/report", "/v1/other")]
    assert codes == [503, 503, 404]


async def test_uncaught_overloads_become_503_and_other_errors_stay(app, gate, api, client):
    db = app.dependency("db", max_concurrency=1)

    @api.get("/full")
    async def full():
        async with db.call(wait=0.1):
            pass

    @api.get("/pushed")
    async def pushed():
        raise ExceptionGroup("tasks", [Overloaded("7.5s")])

    @api.get("/broken")
    async def broken():
        raise ExceptionGroup("tasks", [Overloaded(), KeyError()])

    @api.get("/late")
    async def late():
        async def chunks():
            yield b"begun"
            raise Overloaded

        return StreamingResponse(chunks())

    async with Harness(app):
        async with db.call():
            refused = await asyncio.create_task(client.get("/full"))
        answers = [refused, await client.get("/pushed")]
        with pytest.raises(ExceptionGroup):
            await client.get("/broken")
        with pytest.raises(Overloaded):
            await client.get("/late")
    found = [(one.status_code, one.json()["reason"], one.headers["retry-after"]) for one in answers]
    assert found == [(503, "refused", "1"), (503, "overloaded", "8")]
    assert gate.counts == {"admitted": 4, "refused": 1, "overloaded": 1}


async def test_calls_wait_in_the_order_of_their_routes_priority(app, gate, api, client):
    db, order = app.dependency("db", max_concurrency=1), []
    for priority in ("optional", "urgent"):
        gate.route(f"/{priority}", priority=priority)

    @api.get("/{name}")
    async def query(name: str):
        async with db.call():
            order.append(name)

    async with Harness(app) as harness:
        async with db.call():
            tasks = [asyncio.create_task(client.get(path)) for path in ("/optional", "/other", "/urgent")]
            await harness.advance(1)
        await asyncio.gather(*tasks)
    assert order == ["urgent", "other", "optional"]


async def test_a_plain_endpoint_calls_from_its_thread_and_its_failures_open_the_breaker(app, api, client):
    db = app.dependency("db")

    @api.get("/")
    def query():
        try:
            with db.call():
                raise ConnectionError
        except ConnectionError:
            return "down"

    async with Harness(app, virtual=False):
        statuses = [(await client.get("/")).status_code for _ in range(30)]
    assert statuses[:3] == [200] * 3
    assert 503 in statuses


async def test_paths_of_one_endpoint_are_measured_together(app, api, client):
    latency, names = 0.02, (f"name{number}" for number in range(10_000))

    @api.get("/users/{name}")
    async def user(name: str):
        await asyncio.sleep(latency)

    async with Harness(app) as harness, traffic(lambda: client.get(f"/users/{next(names)}"), every=0.1):
        await harness.advance(3)
        latency = 0.3
        await until(lambda: app.level >= Level.DEGRADED, 5)


async def test_uploads_that_stall_and_are_given_up_are_not_overload(app, gate, api):
    web, stalls = gate.middleware(api), False

    @api.post("/files")
    async def store(request: Request):
        await request.body()
        await asyncio.sleep(0.02)

    async def upload():
        events = [{"type": "http.request", "body": b"x", "more_body": stalls}]

        async def receive():
            return events.pop() if events else await asyncio.sleep(2, {"type": "http.disconnect"})

        scope = {"type": "http", "method": "POST", "path": "/files", "headers": [], "query_string": b""}
        with suppress(ClientDisconnect):
            await web(scope, receive, lambda event: asyncio.sleep(0))

    async with Harness(app) as harness, traffic(upload, every=0.1):
        await harness.advance(5)
        stalls = True
        await harness.advance(6)
        assert app.level == Level.NORMAL
