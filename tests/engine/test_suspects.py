"""Coming back from a death, when storing a suspect's mark takes a long round trip."""

import asyncio

import pytest

from tidegate.errors import BrokerError
from tidegate.history import SUSPECTED
from tidegate.testing import Harness
from tidegate_memory.assignment import MemoryAssignment
from tidegate_memory.message import MemoryMessage

from .tools import Order, bodies, reasons, until


@pytest.fixture(autouse=True)
def distant(monkeypatch):
    """As on Kafka, a death makes suspects of many more than were held. Here that is every message."""
    remember, create = MemoryAssignment.remember, MemoryMessage.__init__

    async def remember_slowly(*arguments):
        await asyncio.sleep(0.15)
        await remember(*arguments)
        await asyncio.sleep(0.15)

    def suspect(message, record, history=None, order=0):
        create(message, record, history or SUSPECTED, order)

    monkeypatch.setattr(MemoryAssignment, "remember", remember_slowly)
    monkeypatch.setattr(MemoryMessage, "__init__", suspect)


@pytest.mark.parametrize("keys", [0, 20])
async def test_suspects_do_not_wait_a_round_trip_each(app, keys):
    order = Order()

    @app.handler("in", max_concurrency=10)
    async def handle(number: int):
        with order.running(number % keys if keys else number, number):
            await asyncio.sleep(0.02)

    async with Harness(app) as harness:
        for n in range(2000):
            harness.put("in", n, key=n % keys if keys else None)
        # It would take 4 s with no marks, and 64 s with a wait for each.
        await until(lambda: not harness.pending("in"), 10)
    order.check(2000)


async def test_a_killer_far_down_the_suspects_costs_one_more_death(app):
    died = asyncio.Event()

    @app.handler("in", max_concurrency=10)
    async def handle(item: str):
        if item == "killer":
            died.set()
            await asyncio.sleep(1000)
        await asyncio.sleep(0.02)

    async with Harness(app) as harness:
        for n in range(1001):
            harness.put("in", "killer" if n == 600 else f"{n}")
        # One death came before, and made the suspects.
        for _ in range(4):
            await asyncio.wait_for(died.wait(), 60)
            died.clear()
            await harness.restart(crash=True)
        await until(lambda: not harness.pending("in"), 60)
        assert (bodies(harness.parked), reasons(harness.parked)) == ([b"killer"], ["crash"])
        assert len(set(bodies(harness.handled))) == 1000


async def test_a_suspect_whose_body_is_invalid_is_parked_and_not_run(app):
    @app.handler("in", max_concurrency=10, order_by="body:key")
    async def handle(body: dict[str, int]):
        await asyncio.sleep(0.02)

    async with Harness(app) as harness:
        for n in range(1000):
            harness.put("in", "invalid" if n == 900 else {"key": n % 20})
        await until(lambda: not harness.pending("in"), 10)
        assert (len(harness.handled), reasons(harness.parked)) == (999, ["invalid"])


async def test_suspects_run_though_no_mark_can_be_stored(app, monkeypatch):
    async def refuse(*_):
        await asyncio.sleep(0.3)
        raise BrokerError("refused")

    monkeypatch.setattr(MemoryAssignment, "remember", refuse)

    @app.handler("in", max_concurrency=10)
    async def handle(body: bytes): ...

    async with Harness(app) as harness:
        for n in range(200):
            harness.put("in", n)
        await until(lambda: len(harness.handled) == 200, 10)
