"""A wall clock that goes back. To a worker, that is also how the history from a fast host looks."""

import pytest
from tenacity import stop_after_attempt, wait_fixed

from tidegate import Defer, Retry, clock
from tidegate.testing import Harness

from .tools import bodies, now, until

YEAR = 365 * 86400


@pytest.fixture
def steps(monkeypatch):
    """Each number added to this list moves the wall clock by that many seconds."""
    steps, real = [], clock.Clock
    monkeypatch.setattr(
        clock, "Clock", lambda now, wall, virtual: real(now, lambda: wall() + sum(steps), virtual)
    )
    return steps


async def test_bad_messages_are_not_taken_for_an_outage(app, steps):
    @app.handler("in", retry=Retry(wait=wait_fixed(4), stop=stop_after_attempt(4)))
    async def handle(body: bytes):
        if body == b"bad":
            raise KeyError

    async with Harness(app) as harness:
        for number in range(30):
            await harness.send("in", b"bad", key=number)
            await harness.send("in", b"good")
        steps.append(-YEAR)
        await until(lambda: len(harness.parked) == 30, within=60)


@pytest.mark.parametrize("set_aside_first", [False, True])
async def test_a_key_that_is_set_aside_for_a_wait_comes_back(app, steps, set_aside_first):
    calls = []

    @app.handler("in")
    async def handle(body: bytes):
        if body == b"first":
            calls.append(now())
            if len(calls) == 1:
                raise Defer(after=20)

    async with Harness(app) as harness:
        await harness.send("in", b"first", key="k")
        for large in [bytes(1 << 20)] * 200:
            harness.put("in", large, key="k")
        await harness.advance(10 if set_aside_first else 0)
        steps.append(-YEAR)
        await until(lambda: harness.handled, within=45)
        assert bodies(harness.handled)[0] == b"first"
        assert calls[1] - calls[0] >= 20
