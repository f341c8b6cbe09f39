"""The collector, and its reference page."""

import asyncio
import re
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, Counter, generate_latest, make_asgi_app

from tests.rigs.waiting import eventually
from tests.telemetry.support import Scrape, forever, scraper
from tidegate import App, Overloaded, Park
from tidegate.telemetry import samples
from tidegate.telemetry.catalog import METRICS
from tidegate.telemetry.metrics import Collector
from tidegate.telemetry.status import HEAVIEST

virtual = pytest.mark.looptime(noop_cycles=0)


def test_the_reference_lists_what_the_collector_gives():
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    rows = [line for line in page.splitlines() if line.startswith("| `tidegate_")]
    assert rows == [
        f"| `tidegate_{name}` | {metric.kind} | {', '.join(metric.labels)} | {metric.meaning} |"
        for name, metric in METRICS.items()
    ]


@virtual
async def test_every_metric_has_samples_with_its_labels(app, memory):
    db = app.dependency("db", max_concurrency=1, rate="10/s")
    app.signal("pool", lambda: 0.5, elevated=1)
    app.handler("s", uses=db, tenant="key")(forever)
    for _ in range(500):
        memory.append("s", b"", b"acme")
    scrape = scraper(app)
    async with app.running():
        await asyncio.sleep(3)
        app.engine.intakes["s"].trouble(samples.Reason.UNREADABLE, "a detail")
        scrape()
        await asyncio.sleep(0.01)
        found = scrape()
    for name, metric in METRICS.items():
        sample = found.find(f"{name}_count" if metric.kind == "histogram" else name)[0]
        assert sample.labels.keys() == {"group", *metric.labels}
    assert found.value("backlog_messages") == 500


@virtual
async def test_counts_and_latencies(app, memory):
    db = app.dependency("db")
    refusals = [Overloaded()]

    @app.handler("s", uses=db, priority="high")
    async def handle(body: str):
        if body == "bad":
            raise Park
        await asyncio.sleep(0.3)
        async with db.call():
            if refusals:
                raise refusals.pop()
            await asyncio.sleep(0.02)

    scrape = scraper(app)
    assert not scrape().samples
    async with app.running():
        assert scrape().value("parked_total", reason="rejected") == 0
        for body in [b"bad"] + [b"good"] * 10:
            memory.append("s", body)
        await asyncio.sleep(10)
        found = scrape()
    assert found.value("handled_total", group="g", source="s", handler="handle", priority="high") == 10
    assert found.value("admitted_total") == 12
    assert found.value("parked_total", reason="rejected") == 1
    assert found.value("deferred_total", reason="overloaded") == 1
    assert [found.value("handler_seconds_bucket", le=le) for le in ("0.25", "0.5", "+Inf")] == [0, 10, 10]
    assert found.value("dependency_call_seconds_sum", dependency="db") == pytest.approx(0.2)
    assert found.value("dependency_failures_total", dependency="db", reason="overloaded") == 1
    assert not scrape().samples


@virtual
async def test_sources_beyond_the_bound_share_a_label(app, memory):
    @app.handler(re.compile(r"s\d+"))
    async def handle(body: bytes): ...

    for number in range(samples.MOST_SOURCES + 20):
        memory.append(f"s{number}", b"")
    async with app.running():
        await asyncio.sleep(0.5)
        found = scraper(app)()
    assert len({one.labels.get("source") for one in found.samples} - {None}) == samples.MOST_SOURCES + 1
    assert found.value("handled_total", source="(other)") == 20
    assert found.value("handler_seconds_count", source="(other)") == 20
    assert found.value("source_owned", source="(other)") == 1


@virtual
async def test_tenants_that_come_and_go_leave_a_bounded_number_of_series(app, memory, monkeypatch):
    monkeypatch.setattr(samples, "MOST_TENANTS", 3)
    monkeypatch.setattr(samples, "LEAST_TENANT_BACKLOG", 2)

    @app.handler("s", tenant="key", order_by=None)
    async def handle(body: bytes):
        await asyncio.sleep(1)

    scrape, names = scraper(app), set()
    async with app.running():
        for wave in range(5):
            for number in range(40):
                memory.append("s", b"", b"%d-%d" % (wave, number // 2))
            await asyncio.sleep(0.9)
            found = scrape().find("tenant_backlog_messages")
            assert 0 < len(found) <= HEAVIEST
            names |= {one.labels["tenant"] for one in found}
            await asyncio.sleep(20)
    assert len(names - {"(other)"}) == 3
    assert "(other)" in names


@virtual
@pytest.mark.parametrize(
    ("tenant", "label"),
    [
        (b'a"} 1\nfake_metric{x="', 'a"} 1\\nfake_metric{x="'),
        (b"\xff\x00\x1b[2J\r", "\\xff\\x00\\x1b[2J\\r"),
        ("Müller\u202e".encode(), "Müller\\u202e"),
        (b"x" * 10_000, "x" * 55 + "#"),
    ],
    ids=["quotes", "controls", "unicode", "long"],
)
async def test_a_tenants_name_stays_text(app, memory, tenant, label):
    app.handler("s", tenant="key", max_concurrency=1)(forever)
    for _ in range(200):
        memory.append("s", b"", tenant)
    scrape = scraper(app)
    async with app.running():
        await asyncio.sleep(2)
        found = scrape()
    (sample,) = found.find("tenant_backlog_messages")
    assert sample.labels["tenant"].startswith(label)
    assert len(sample.labels["tenant"]) <= 64
    assert all(one.name.startswith("tidegate_") for one in found.samples)


async def test_apps_join_an_existing_registry_behind_a_web_app(app):
    other = App("memory://", group="other")
    registry = CollectorRegistry()
    Counter("requests", "The user's own.", registry=registry).inc()
    registry.register(Collector(app, other))
    sent = []

    async def receive():
        return {"type": "http.request"}

    async def send(event):
        sent.append(event)

    for each in app, other:
        each.handler("s")(forever)
    async with app.running(), other.running():
        await make_asgi_app(registry)({"type": "http", "method": "GET", "headers": []}, receive, send)
        in_thread = await eventually(lambda: asyncio.to_thread(generate_latest, registry))
    for found in Scrape(sent[-1]["body"].decode()), Scrape(in_thread.decode()):
        assert "requests_total 1.0" in found.text
        assert [one.labels["group"] for one in found.find("connected")] == ["g", "other"]
