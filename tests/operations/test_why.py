"""Each cause of waiting has its answer."""

import asyncio

import pytest
from tenacity import wait_fixed

from tests.rigs import Record
from tidegate import Overloaded, Retry

from .support import Team, numbered, of_tenant, virtual


async def fail(message, ctx):
    await asyncio.sleep(0.01)
    raise OSError


async def slow(message, ctx):
    await asyncio.sleep(1)


async def push_back(message, ctx):
    raise Overloaded(retry_after=30)


KEYED = {"order_by": "key", "retry": Retry(wait=wait_fixed(60))}
TENANTS = {"tenant": "header:tenant"}


@virtual
@pytest.mark.parametrize(
    ("reason", "words", "db", "options", "work", "records", "about"),
    [
        ("idle", "Nothing is waiting", {}, {}, slow, [], {}),
        ("rate", "rate of 'db' is used up", {"rate": 5}, {}, slow, numbered(99), {}),
        ("concurrency", "'db' is full: 2 at once", {"max_concurrency": 2}, {}, slow, numbered(99), {}),
        ("breaker", "Calls to 'db' keep failing", {}, {}, fail, numbered(99), {}),
        ("overloaded", "pushing back", {}, {}, push_back, numbered(99), {}),
        ("overloaded", "pushing back", {"rate": 50}, {}, push_back, numbered(99), {}),
        ("overloaded", "This tenant", {}, TENANTS, push_back, of_tenant(b"a", 9), {"tenant": "a"}),
        ("key_order", "5 wait behind", {}, KEYED, slow, numbered(9, key=b"k"), {"key": "k"}),
        ("key_order", "one message at a time", {}, KEYED, slow, numbered(9, key=b"k"), {}),
        ("retry", "runs again in 5", {}, KEYED, fail, numbered(3, key=b"k"), {"key": "k"}),
        ("delayed", "was delayed", {}, KEYED, fail, [Record(b"1")], {}),
    ],
)
async def test_the_cause_is_named(rig, reason, words, db, options, work, records, about):
    async with Team(rig, db, **options) as team:
        source, team.work = await team.source(), work
        await rig.produce(source, records)
        await team.start()
        await team.start()
        await asyncio.sleep(3.5)
        answer = await team.app().why(source, **about)
        assert (answer.reason, words in answer.text) == (reason, True), answer.text
        assert len(answer.workers) == 2


@virtual
async def test_orders_and_absent_workers_are_named(rig):
    async with Team(rig, priority="optional", **TENANTS) as team:
        source = await team.source()
        operator = team.app()
        await operator.pause(source, tenant="a")
        assert (await operator.why(source)).reason == "no_worker"
        await team.start()
        assert (await operator.why(source, tenant="a")).reason == "operator"
        assert (await operator.why(source, tenant="b")).reason == "idle"
        await rig.produce(source, of_tenant(b"a", 3))
        await asyncio.sleep(1)
        assert (await operator.why(source)).reason == "operator"
        await operator.hold_level("severe")
        answer = await operator.why(source, tenant="b")
        assert (answer.reason, "SEVERE (operator)" in answer.text) == ("level", True)
