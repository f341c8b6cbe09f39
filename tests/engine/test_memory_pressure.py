"""High memory pauses work only for as long as that can free some."""

import asyncio

import pytest

from tidegate import Level
from tidegate.overload import process
from tidegate.testing import Harness

from .tools import until


@pytest.fixture
def memory_in_use(monkeypatch):
    share = [0.5]
    monkeypatch.setattr(process, "_memory", lambda root: share[0])
    return share


@pytest.mark.parametrize(("priority", "share"), [("background", 0.86), ("default", 0.96)])
async def test_a_heap_that_stays_large_alerts_once_and_work_goes_on(
    app, memory_in_use, caplog, priority, share
):
    @app.handler("s", priority=priority, max_concurrency=1)
    async def handle(body: bytes):
        await asyncio.sleep(0.2)

    async with Harness(app) as harness:
        # A virtual clock turns the process's signals off.
        signals = harness.engine.governor._process = process.ProcessSignals()
        for _ in range(300):
            harness.put("s", b"")
        await harness.advance(2)
        memory_in_use[0] = share
        await until(lambda: harness.engine.routes[0].paused, 3)
        await until(lambda: app.level == Level.NORMAL, 20)
        await until(lambda: not harness.pending("s"), 70)
        assert caplog.text.count("Memory is near its limit") == caplog.text.count("Paused") == 1
        memory_in_use[0] = 0.78
        await harness.advance(2)
        assert signals.memory_alert
        memory_in_use[0] = 0.7
        await until(lambda: not signals.memory_alert, 2)


def test_the_alert_follows_the_configured_thresholds_down_to_their_exit(memory_in_use):
    signals = process.ProcessSignals(memory_steps=[process.Step(Level.DEGRADED, 0.5, 0.4)])
    assert signals.measure(0, 0, buffered=True)["memory"] == 0.5
    memory_in_use[0] = 0.45
    assert (signals.measure(1, 0, buffered=False)["memory"], signals.memory_alert) == (0, True)
