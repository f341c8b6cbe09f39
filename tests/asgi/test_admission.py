"""Which requests get in."""

import asyncio
from collections import Counter

import pytest
from prometheus_client import CollectorRegistry

from tidegate import App, ConfigError
from tidegate.asgi import Gate
from tidegate.overload.levels import PRIORITIES
from tidegate.testing import Harness

from .tools import application, outcome, request, traffic


@pytest.mark.parametrize(
    ("level", "admitted"),
    [
        ("normal", [10, 10, 10, 10, 10]),
        ("elevated", [10, 10, 10, 5, 5]),
        ("degraded", [10, 10, 10, 0, 0]),
        ("critical", [5, 0, 0, 0, 0]),
    ],
)
async def test_routes_follow_the_policy_table_and_health_checks_do_not(app, gate, level, admitted):
    for priority in PRIORITIES:
        gate.route(f"/{priority}", priority=priority)
    web = gate.middleware(application())
    async with Harness(app) as harness:
        harness.force_level(level)
        found = [[await outcome(web, f"/{name}") for _ in range(10)].count(200) for name in PRIORITIES]
        assert await outcome(web, "/healthz", {"request-timeout": "0"}) == 200
    assert found == admitted
    assert gate.counts == Counter(admitted=sum(admitted), level=50 - sum(admitted))


async def test_a_changed_cell_of_the_table_applies_to_requests():
    app = App(policy={"normal": {"default": "pause"}})
    assert await outcome(Gate(app).middleware(application()), "/") == "level"
    app.governor().close()


@pytest.mark.parametrize(
    ("pattern", "target", "scope", "matches"),
    [
        ("/a", "/a/", {}, True),
        ("/a", "/ab", {}, False),
        ("/a", "/a/b", {}, False),
        ("/a/*", "/a", {}, True),
        ("/a/*", "//a/b/c", {}, True),
        (" post  /a/{id}/b ", "POST /a/7/b", {}, True),
        ("POST /a/{id}", "GET /a/7", {}, False),
        ("GET /a", "HEAD /a", {}, True),
        ("/a", "/api/a", {"root_path": "/api"}, True),
        ("/apiary", "/apiary", {"root_path": "/api"}, True),
        ("/*", "/healthz/../reports", {}, True),
    ],
)
async def test_patterns(app, gate, pattern, target, scope, matches):
    gate.route(pattern, priority="Optional")
    async with Harness(app) as harness:
        harness.force_level("degraded")
        assert await outcome(gate.middleware(application()), target, **scope) == ("level" if matches else 200)


async def test_a_sick_dependency_sheds_only_its_routes_and_only_for_someone_above(app, gate):
    db = app.dependency("db", max_concurrency=2, adaptive=False)
    app.signal("pool", lambda: 1, dependency=db, degraded=1)
    gate.route("/report", priority="background", uses=db)
    gate.route("/order", uses="db")
    gate.route("/static", priority="background")
    web = gate.middleware(application())
    async with Harness(app) as harness:
        await harness.advance(1)
        assert await outcome(web, "/report") == 200
        async with db.call(priority="optional"):
            assert await outcome(web, "/report") == "level"
        assert [await outcome(web, path) for path in ("/order", "/report", "/static")] == [200, "level", 200]


@pytest.mark.parametrize(("level", "expected"), [("normal", 200), ("elevated", 50), ("degraded", 22)])
async def test_retries_get_their_share_beside_fresh_requests(app, gate, level, expected):
    web, retries = gate.middleware(application()), []
    async with Harness(app) as harness:
        harness.force_level(level)
        for _ in range(200):
            assert await outcome(web, "/", {"retry-attempt": "0"}) == 200
            retries.append(await outcome(web, "/", {"retry-attempt": " 2"}))
        await harness.advance(2)
        assert {await outcome(web, "/", {"retry-attempt": "2"}) for _ in range(20)} == {200}
    assert retries.count(200) == pytest.approx(expected, abs=1)
    assert set(retries) <= {200, "retry"}


@pytest.mark.parametrize(
    ("headers", "scope", "expected"),
    [
        ({}, {}, 200),
        ({"content-length": "1000"}, {}, 200),
        ({"content-length": "1001"}, {}, "costly"),
        ({"content-length": "-1"}, {}, "costly"),
        ({"content-length": "9" * 5000}, {}, "costly"),
        ({"content-length": "1", "transfer-encoding": "chunked"}, {}, "costly"),
        ({}, {"http_version": "2"}, "costly"),
    ],
)
async def test_a_body_that_is_large_or_of_unknown_size_is_costly(app, gate, headers, scope, expected):
    gate.route("/*", max_cost=1000)
    web = gate.middleware(application())
    async with Harness(app) as harness:
        assert await outcome(web, "POST /", headers, **scope) == 200
        harness.force_level("degraded")
        assert await outcome(web, "POST /", headers, **scope) == expected


async def test_a_cost_function_that_fails_on_the_input_makes_it_costly(app, gate, caplog):
    gate.route("/*", cost=lambda scope: float(scope["query_string"]), max_cost=10)
    web = gate.middleware(application())
    async with Harness(app) as harness:
        harness.force_level("degraded")
        found = [await outcome(web, "/", query_string=text) for text in (b"10", b"11", b"nan", b"secret")]
    assert found == [200, "costly", "costly", "costly"]
    assert "raised ValueError" in caplog.text
    assert "secret" not in caplog.text


async def test_a_request_that_cannot_meet_its_deadline_is_refused_until_the_estimate_lapses(app):
    gate = Gate(app, deadline_header="X-Timeout-Ms")
    gate.route("/tight", deadline="0.5s")
    web = gate.middleware(application(lambda path: asyncio.sleep(0.01 if path == "/quick" else 1)))
    short = {"x-timeout-ms": "500"}
    async with Harness(app) as harness:
        async with traffic(
            *(lambda path=path: request(web, path) for path in ("/slow/1", "/quick", "/tight"))
        ):
            await harness.advance(5)
        assert await outcome(web, "/quick", {"x-timeout-ms": "0"}) == "expired"
        assert await outcome(web, "/slow/2", short) == 200
        harness.force_level("elevated")
        assert await outcome(web, "/slow/2", short) == "expired"
        assert await outcome(web, "/tight", {"x-timeout-ms": "9000"}) == "expired"
        assert await outcome(web, "/quick", short) == 200
        assert await outcome(web, "/slow/2", {"x-timeout-ms": "1500"}) == 200
        await harness.advance(7)
        assert await outcome(web, "/slow/2", short) == 200


@pytest.mark.parametrize("junk", ["", "-1", "nan", "1e999", "\xb2", "\xff\x00", "9" * 10_000, "urgent"])
async def test_junk_in_headers_is_ignored_and_raises_no_priority(app, gate, junk):
    gate.route("/report", priority="background")
    web = gate.middleware(application())
    headers = dict.fromkeys(("retry-attempt", "request-timeout", "priority"), junk)
    async with Harness(app) as harness:
        harness.force_level("severe")
        assert [await outcome(web, path, headers) for path in ("/", "/", "/report")] == [200, 200, "level"]


@pytest.mark.parametrize("kind", ["websocket", "lifespan"])
async def test_other_protocols_pass_untouched(app, gate, kind):
    seen, arguments = [], ({"type": kind}, object(), object())

    async def inner(*given):
        seen.append(given)

    async with Harness(app) as harness:
        harness.force_level("critical")
        await gate.middleware(inner)(*arguments)
    assert seen == [arguments]


async def test_decisions_reach_prometheus_and_the_log_without_the_clients_paths(app, gate, caplog):
    gate.route("/report/{name}", priority="optional")
    (registry := CollectorRegistry()).register(gate)
    async with Harness(app) as harness:
        harness.force_level("degraded")
        for _ in range(3):
            await request(gate.middleware(application()), "/report/secret")
        await harness.advance(1)
    labels = {"group": "test", "route": "/report/{name}", "priority": "optional", "decision": "level"}
    assert registry.get_sample_value("tidegate_requests_total", labels) == 3
    assert "Refused requests: 3 of /report/{name} (level)" in caplog.text


@pytest.mark.parametrize(
    ("pattern", "options", "message"),
    [
        ("reports", {}, "A route looks like"),
        ("/a/*/b", {}, "A route looks like"),
        ("/a/{rest:path}", {}, "A route looks like"),
        ("/a/{name}.csv", {}, "whole segment"),
        ("/taken/", {}, "already a route"),
        ("/a", {"priority": "asap"}, "Route '/a': priority"),
        ("/a", {"deadline": "soon"}, "deadline: expected a duration"),
        ("/a", {"cost": 5}, "needs max_cost"),
        ("/a", {"uses": "db"}, "no dependency 'db'"),
    ],
)
def test_a_wrong_route_is_refused_by_name(gate, pattern, options, message):
    gate.route("/taken")
    with pytest.raises(ConfigError, match=message):
        gate.route(pattern, **options)
