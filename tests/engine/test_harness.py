"""The harness changes no call's path, and refuses what would make a test pass for the wrong reason."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from tidegate import Overloaded, Park, TidegateError
from tidegate.dependencies.dependency import RUNNER
from tidegate.runtime.thread_runner import ThreadRunner
from tidegate.testing import Harness


@pytest.fixture(autouse=True)
def handler(app):
    @app.handler("orders")
    async def handle(body: bytes): ...


async def test_pending_refuses_a_source_that_no_handler_reads(app):
    async with Harness(app) as harness:
        with pytest.raises(TidegateError, match="No handler reads 'ordres'"):
            harness.pending("ordres")


async def test_it_never_consumes_from_the_apps_own_connection(app):
    async with app.connected():
        with pytest.raises(TidegateError, match="connected to another broker"):
            async with Harness(app):
                pass


async def test_a_plain_def_runs_as_in_production_and_is_recorded(app):
    runners = set()

    async def later():
        raise Park("later")

    @app.handler(re.compile("mail.*"))
    def send(number: int):
        runners.add(type(RUNNER.get()))
        if number == 1:
            raise Park("now")
        return later() if number == 2 else None

    async with Harness(app) as harness:
        for body in 0, 1, 2, "not a number":
            await harness.send("mail.eu", body)
    assert runners == {ThreadRunner}
    assert [message.body for message in harness.handled] == [b"0"]
    assert list(map(str, harness.errors)) == ["now", "later"]
    assert [outcome.reason for outcome in harness.parked] == ["rejected", "rejected", "invalid"]


@pytest.mark.parametrize("rate", [None, "10/s"])
async def test_idle_leaves_what_a_retry_after_holds_back(app, rate):
    @app.handler("hooks", uses=app.dependency("api", rate=rate))
    async def call(body: bytes):
        raise Overloaded("30s")

    async with Harness(app) as harness:
        await harness.send("hooks", "first")
        await harness.send("hooks", "second")
        assert (len(harness.deferred), harness.pending("hooks")) == (1, 2)


async def test_idle_outlasts_brief_push_back(app):
    refuse = set(range(0, 100, 10))

    @app.handler("hooks")
    async def call(number: int):
        if number in refuse:
            refuse.remove(number)
            raise Overloaded

    async with Harness(app) as harness:
        for number in range(100):
            harness.put("hooks", number)
        await harness.idle()
        assert len(harness.handled) >= 90


async def test_idle_waits_for_a_rate(app):
    @app.handler("hooks", uses=app.dependency("api", rate="6/min"))
    async def call(body: bytes): ...

    async with Harness(app) as harness:
        for number in range(3):
            harness.put("hooks", number)
        await harness.idle()
        assert len(harness.handled) == 3


async def test_idle_follows_a_message_to_a_new_source_that_matches_a_pattern(app):
    @app.handler(re.compile(r"step\d"))
    async def step(number: int):
        if number < 3:
            await app.publish(f"step{number + 1}", number + 1)

    async with Harness(app) as harness:
        await harness.send("step1", 1)
        assert [message.source for message in harness.handled] == ["step1", "step2", "step3"]


async def test_a_failed_check_of_pytests_is_among_the_errors(app):
    @app.handler("awaited")
    async def awaited(body: str):
        pytest.fail(body)

    @app.handler("plain")
    def plain(body: str):
        pytest.fail(body)

    async with Harness(app) as harness:
        await harness.send("awaited", "on the loop")
        await harness.send("plain", "in a thread")
    assert list(map(str, harness.errors)) == ["on the loop", "in a thread"]


async def test_a_crash_stores_nothing_of_what_a_lifespan_publishes_at_its_end(app):
    @app.lifespan
    async def announce():
        await app.publish("news", "up")
        yield
        await app.publish("news", "down")

    async with Harness(app) as harness:
        await harness.restart(crash=True)
    assert [message.body for message in harness.published("news")] == [b"up", b"up", b"down"]


async def test_deadlines_can_be_set_from_the_real_time(app):
    @app.handler("in", deadline="header:until")
    async def handle(body: str): ...

    for _ in range(2):
        async with Harness(app) as harness:
            for body, minutes in ("late", -1), ("in time", 1):
                await harness.send(
                    "in", body, headers={"until": datetime.now(UTC) + timedelta(minutes=minutes)}
                )
            await harness.advance("2m")
        assert [message.body for message in harness.handled] == [b"in time"]
        assert [(one.message.body, one.reason) for one in harness.parked] == [(b"late", "expired")]
