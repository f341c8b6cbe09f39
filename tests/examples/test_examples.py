"""Every file in examples/, as it is."""

import asyncio
import io
import json
import socket
import time

import fastavro
import httpx
import uvicorn

from tests.rigs.waiting import eventually
from tidegate.testing import Harness
from tidegate_memory import Memory

from .tools import EXAMPLES, load, serving


async def test_billing_keeps_a_quiet_tenant_ahead_of_a_flood():
    assert len((EXAMPLES / "billing.py").read_text().splitlines()) < 40
    async with Harness(load("billing").app) as harness:
        for number in range(400):
            harness.put("payments", {"account": f"a{number}", "cents": 5}, headers={"tenant": "flood"})
        harness.put("payments", {"account": "quiet", "cents": 5}, headers={"tenant": "quiet"})
        harness.put("payments", {"account": "odd", "cents": -5}, headers={"tenant": "quiet"})
        await harness.idle()
        charged = [message.key for message in harness.published("emails")]
        assert (len(charged), harness.pending("emails")) == (401, 0)
    assert charged.index(b"quiet") < 200
    assert [outcome.error for outcome in harness.parked] == ["the amount is not positive"]


async def test_webhooks_wait_as_long_as_they_are_told_and_others_go_on(monkeypatch):
    calls = []
    scripts = {"/busy": [429, 200], "/flaky": [500, 200], "/gone": [410], "/calm": [204]}

    def answer(path, headers, body):
        calls.append((path, time.monotonic(), headers["Idempotency-Key"], body))
        return scripts[path].pop(0), {"Retry-After": "2"}, b""

    with serving(answer) as url:
        monkeypatch.setenv("WEBHOOK_URLS", json.dumps({path[1:]: url + path for path in scripts}))
        async with Harness(load("webhooks").app, virtual=False) as harness:
            for tenant in ("busy", "flaky", "gone", "stranger", "calm"):
                await harness.send("webhooks", {"for": tenant}, headers={"tenant": tenant})
            await eventually(lambda: not harness.pending("webhooks"))

    first, second = (call for call in calls if call[0] == "/busy")
    assert second[1] - first[1] >= 2
    assert first[2:] == second[2:] == ("webhooks:0:0", b'{"for":"busy"}')
    assert len(harness.handled) == 3
    assert [(one.reason, one.attempts) for one in harness.deferred] == [("overloaded", 0), ("error", 1)]
    assert [one.error for one in harness.parked] == ["HTTP 410", "the tenant has no webhook"]


async def test_the_replay_rebuilds_the_last_day_and_announces_nothing(capsys):
    example, broker = load("replay"), Memory()
    for sku, version, age in [("old", 1, 90_000), ("a", 1, 60), ("a", 2, 50), ("b", 1, 40)]:
        body = json.dumps({"sku": sku, "version": version}).encode()
        broker.append("products", body, sku.encode(), [], time.time() - age)
    async with example.app.connected(broker):
        await example.main("rebuild")
    assert {sku: product.version for sku, product in example.index.items()} == {"a": 2, "b": 1}
    assert capsys.readouterr().out == "Replayed 3 of 3 messages, and parked 0\n"
    assert not broker.published("indexed")
    assert broker.unsettled("products", "search") == 4


async def test_the_file_decides_which_topic_goes_first_and_which_pauses():
    app = load("priorities").app
    app.configure(EXAMPLES / "priorities.toml")
    async with Harness(app) as harness:
        harness.force_level("degraded")
        for source, count in [("newsletters", 20), ("receipts", 100), ("password-resets", 10)]:
            for _ in range(count):
                harness.put(source, "someone@example.com")
        await harness.idle()
        sources = [message.source for message in harness.handled]
        assert (sources[:30].count("password-resets"), len(sources)) == (10, 110)
        harness.force_level(None)
        await harness.advance(5)
        assert harness.pending("newsletters") == 0


async def test_the_web_service_consumes_and_sheds_under_uvicorn(monkeypatch):
    monkeypatch.setenv("TIDEGATE_BROKER", "memory://")
    example = load("web")
    server = uvicorn.Server(uvicorn.Config(example.api, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(server.serve([listener]))
        try:
            async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
                await eventually(lambda: server.started)
                order = {"sku": "a", "count": 2}
                assert (await client.post("/orders", json=order)).status_code == 202
                await eventually(lambda: example.sold == {"a": 2})

                async def statuses_are(*expected):
                    answers = [await client.get(path) for path in ("/reports/sales", "/readyz")]
                    return tuple(answer.status_code for answer in answers) == expected

                await eventually(lambda: statuses_are(200, 200))
                await example.app.hold_level("degraded")
                await eventually(lambda: statuses_are(503, 200))
                assert (await client.post("/orders", json=order)).status_code == 202
                await example.app.hold_level("auto")
                await eventually(lambda: example.sold == {"a": 4})
        finally:
            server.should_exit = True
            await task
    assert example.app.engine is None


async def test_avro_outlasts_its_registry_and_parks_only_bad_bodies(monkeypatch):
    fields = [{"name": "sku", "type": "string"}, {"name": "count", "type": "int"}]
    schemas = {number: {"type": "record", "name": "Order", "fields": fields[:number]} for number in (1, 2)}
    failures = [(502, {}, b"<h1>Bad Gateway</h1>")]

    def answer(path, headers, body):
        number = int(path.partition("?")[0].removeprefix("/schemas/ids/"))
        if number not in schemas:
            return 404, {}, b'{"error_code": 40403, "message": "Schema not found"}'
        found = json.dumps({"schema": json.dumps(schemas[number])}).encode()
        return failures.pop() if failures else (200, {"Content-Type": "application/json"}, found)

    def encoded(number, record):
        fastavro.schemaless_writer(body := io.BytesIO(), schemas[number], record)
        return b"\0" + number.to_bytes(4) + body.getvalue()

    good = [encoded(1, {"sku": "old"}), encoded(2, {"sku": "new", "count": 3})]
    bad = [b"", b'{"sku": "json"}', good[1][:-2], b"\0" + (9).to_bytes(4) + b"unknown schema"]
    with serving(answer) as url:
        monkeypatch.setenv("SCHEMA_REGISTRY_URL", url)
        async with Harness(load("avro_orders").app, virtual=False) as harness:
            for body in good + bad:
                await harness.send("orders", body)
            await eventually(lambda: not harness.pending("orders"))
    picks = sorted(message.body for message in harness.published("picks"))
    assert picks == [b'{"sku":"new","count":3}', b'{"sku":"old","count":1}']
    assert [(one.message.body, one.reason) for one in harness.parked] == [(body, "invalid") for body in bad]
    assert [one.message.body for one in harness.deferred] == good[:1]
