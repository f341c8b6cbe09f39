"""A handler that cancels Tidegate's own tasks, and spares the one that runs the app."""

import asyncio

import pytest

from tests.engine.tools import until
from tidegate import App, TidegateError
from tidegate.telemetry.health import why_not_alive, why_not_ready

pytestmark = pytest.mark.looptime(noop_cycles=0)


@pytest.fixture
def app():
    app, spared = App("memory://", group="g", grace=1), set()

    @app.lifespan
    async def feed():
        spared.add(asyncio.current_task())
        await app.publish("in", b"")
        yield

    @app.handler("in")
    async def handle(body: bytes):
        for task in asyncio.all_tasks() - spared - {asyncio.current_task()}:
            task.cancel()

    return app


async def test_it_fails_both_probes(app):
    async with app.running():
        engine = app.engine
        await until(lambda: why_not_alive(engine), 5)
        assert "cancelled" in why_not_ready(engine)
    assert why_not_alive(engine) is None


async def test_it_ends_run(app):
    with pytest.raises(TidegateError, match="cancelled"):
        async with asyncio.timeout(5):
            await app.run()


async def test_it_ends_a_replay(app):
    await app.publish("in", b"")
    with pytest.raises(TidegateError, match="cancelled"):
        async with asyncio.timeout(5):
            await app.replay("in")
