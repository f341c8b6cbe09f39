"""The HTTP port, and what liveness and readiness follow."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from tests.brokers.ports import HOST, free_port, is_listening
from tests.rigs import on
from tests.rigs.descriptors import no_descriptors
from tests.rigs.waiting import eventually
from tests.telemetry.support import Scrape, forever, get, request
from tidegate import App, Level
from tidegate.errors import ConfigError
from tidegate.telemetry import health, metrics
from tidegate.telemetry.port import MOST_CONNECTIONS
from tidegate.telemetry.status import status

OK = 200, "ok\n"


@pytest.fixture
def port(app):
    port = free_port()
    app.configure(metrics=f"{HOST}:{port}")
    return port


async def answers(port, path, code):
    async def matches():
        return (await get(port, path))[0] == code

    await eventually(matches, f"{path} to answer {code}")


async def test_it_is_off_until_configured(app):
    app.handler("s")(forever)
    async with app.running():
        assert "tidegate-http" not in {thread.name for thread in threading.enumerate()}


async def test_it_only_reads_and_closes_with_the_app(app, port, capfd):
    app.handler("s")(forever)
    async with app.running():
        code, text = await get(port, "/metrics")
        assert (code, Scrape(text).value("backlog_messages")) == (200, 0)
        assert await get(port, "/healthz") == await get(port, "/readyz/?verbose") == OK
        assert await get(port, "/<b>") == (404, "Try /metrics, /healthz or /readyz\n")
        assert (await get(port, "/metrics", "POST"))[0] == 501
        with socket.create_connection((HOST, port)), socket.create_connection((HOST, port)) as garbled:
            garbled.sendall(b"\x16\x03\x01 not HTTP\r\n\r\n")
            assert await get(port, "/healthz") == OK
    assert not is_listening(port)
    assert capfd.readouterr().err == ""
    async with app.running():
        assert await get(port, "/readyz") == OK


async def test_a_port_in_use_is_one_clear_error(app, port):
    app.handler("s")(forever)
    with socket.create_server((HOST, port)), pytest.raises(ConfigError) as raised:
        async with app.running():
            pass
    assert str(raised.value) == f"Cannot serve metrics on {HOST}:{port}: Address already in use"
    assert app.engine is None


async def test_not_ready_while_starting_or_draining_and_unmoved_by_the_level(app, memory, port):
    app.configure(metrics=f"{HOST}:{port}", grace=30)
    started, seen = asyncio.Event(), []

    @app.handler("s")
    async def handle(body: bytes):
        started.set()
        await eventually(lambda: app.engine.stopping)
        seen.extend([await get(port, "/readyz"), await get(port, "/healthz")])

    memory.append("s", b"")
    async with app.prepared() as engine:
        assert await get(port, "/readyz") == (503, "starting\n")
        await engine.start()
        await started.wait()

        def paused():
            engine.governor.forced = Level.CRITICAL
            return status(engine).sources[0].handlers[0].paused

        await eventually(paused)
        assert await get(port, "/healthz") == await get(port, "/readyz") == OK
    assert seen == [(503, "stopping\n"), OK]


async def test_a_blocked_loop_fails_the_probes_and_is_still_scraped(app, port, monkeypatch):
    monkeypatch.setattr(metrics, "_LOOP_WAIT", 0.3)
    app.handler("s")(forever)
    async with app.running():
        with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
            patch.setattr(health, "_UNREADY_AFTER", 0.2)
            patch.setattr(health, "_DEAD_AFTER", 0.2)
            scraped, alive, ready = pool.map(request, [port] * 3, ["/metrics", "/healthz", "/readyz"])
        assert Scrape(scraped[1]).value("loop_stalled_seconds") >= 0.3
        assert Scrape(scraped[1]).value("connected") == 1
        assert alive[0] == ready[0] == 503
        assert "event loop" in alive[1]
        await answers(port, "/readyz", 200)


async def test_threads_that_never_return_fail_liveness(app, memory, port, monkeypatch):
    release = threading.Event()

    @app.handler("s", timeout=0.1)
    def handle(body: bytes):
        release.wait()

    memory.append("s", b"")
    async with app.running():
        try:
            monkeypatch.setattr(health, "_DEAD_AFTER", 0.3)

            async def stuck():
                return await get(port, "/healthz") == (503, "the calls of 'handle' never return\n")

            await eventually(stuck)
        finally:
            release.set()
        await answers(port, "/healthz", 200)


@pytest.mark.looptime
async def test_slow_calls_and_a_long_idle_time_leave_it_alive(app, memory):
    @app.handler("s", max_concurrency=1, timeout=20)
    async def handle(body: bytes):
        await asyncio.sleep(19)

    for _ in range(5):
        memory.append("s", b"")
    async with app.running():
        for _ in range(19):
            await asyncio.sleep(10)
            assert health.why_not_alive(app.engine) is None


@on("kafka", "rabbitmq")
async def test_a_broker_outage_ends_readiness_but_not_liveness(rig):
    source, proxy, port = await rig.source(), await rig.proxy(), free_port()
    app = App(proxy.url, group=rig.group, metrics=port, grace=0)
    app.handler(source, max_concurrency=1, order_by=None)(forever)
    await rig.produce(source, [b""] * 300)

    async def backlog():
        return [one.value for one in Scrape((await get(port, "/metrics"))[1]).find("backlog_messages")]

    async def counted():
        return await backlog() == [300]

    async with app.running():
        await eventually(counted, "the whole backlog to be counted")
        assert await get(port, "/readyz") == OK
        proxy.refuse()
        await answers(port, "/readyz", 503)
        assert await get(port, "/healthz") == OK
        assert (await get(port, "/metrics"))[0] == 200
        proxy.heal()
        await answers(port, "/readyz", 200)


@on("memory", "rabbitmq")
async def test_a_standby_is_ready(rig):
    source = await rig.source()
    owner, standby = (App(rig.broker(), group=rig.group, grace=0) for _ in range(2))
    for app in owner, standby:
        app.handler(source, order_by="key")(forever)
    async with owner.running():
        await eventually(lambda: status(owner.engine).sources[0].owns)
        async with standby.running():
            assert health.why_not_ready(standby.engine) is None
            assert not status(standby.engine).sources[0].owns


async def test_idle_connections_cannot_take_unbounded_threads(app, port):
    app.handler("s")(forever)
    async with app.running():
        with ExitStack() as stack:
            for _ in range(MOST_CONNECTIONS):
                stack.enter_context(socket.create_connection((HOST, port)))
            with pytest.raises(ConnectionError):
                request(port, "/healthz")

        def served():
            with suppress(ConnectionError):
                return request(port, "/healthz") == OK

        await eventually(served)


async def test_it_waits_for_a_free_descriptor_without_spinning(app, port, monkeypatch):
    tries, accept = [], socket.socket.accept
    monkeypatch.setattr(socket.socket, "accept", lambda self: tries.append(None) or accept(self))
    app.handler("s")(forever)
    async with app.running():
        with socket.socket() as client, no_descriptors():
            client.connect((HOST, port))
            await eventually(lambda: tries)
            await asyncio.sleep(0.2)
            count = len(tries)
        assert await get(port, "/healthz") == OK
    assert count < 50
