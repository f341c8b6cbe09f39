"""A process that is frozen, or whose loop is blocked, for longer than a timeout."""

import asyncio
import time

import pytest

from tests.rigs import eventually
from tidegate import Context

TIMEOUT = 0.3


def stand_still():
    time.sleep(2 * TIMEOUT)


async def test_a_call_is_not_timed_out_for_it_but_still_for_its_own_slowness(app):
    db, inside = app.dependency("db", timeout=TIMEOUT, adaptive=False), []

    async def call(seconds):
        async with db.call():
            inside.append(seconds)
            await asyncio.sleep(0.02)
            await asyncio.sleep(seconds)

    quick, hung = (asyncio.create_task(call(seconds)) for seconds in (0.02, 5))
    await asyncio.sleep(0)
    assert len(inside) == 2
    stand_still()
    await quick
    with pytest.raises(TimeoutError):
        await hung
    app.governor().close()


async def test_a_handler_that_marks_a_call_afterwards_keeps_its_excuse(app):
    db, attempts = app.dependency("db"), []

    @app.handler("in", uses=db, timeout=TIMEOUT)
    async def handle(body: bytes, ctx: Context):
        await asyncio.sleep(0.01)
        if ctx.attempt == 1:
            stand_still()
        await asyncio.sleep(0.01)
        async with db.call():
            await asyncio.sleep(0.1)
        attempts.append(ctx.attempt)

    async with app.running():
        await app.publish("in", b"")
        await eventually(lambda: attempts)
    assert attempts == [1]


async def test_a_hung_call_is_timed_out_though_the_loop_stands_still_again_and_again(app):
    db = app.dependency("db", timeout=TIMEOUT, adaptive=False)

    async def call():
        async with db.call():
            await asyncio.Event().wait()

    def block():
        nonlocal blocking
        time.sleep(0.22)
        blocking = loop.call_soon(block)

    loop, hung = asyncio.get_running_loop(), asyncio.create_task(call())
    blocking = loop.call_soon(block)
    await asyncio.wait([hung], timeout=4.5)
    blocking.cancel()
    app.governor().close()
    assert not hung.cancel()
    assert isinstance(hung.exception(), TimeoutError)
