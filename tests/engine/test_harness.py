"""The harness changes no call's path, and refuses what would make a test pass for the wrong reason."""

import re

import pytest

from tidegate import Park, TidegateError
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
