"""The first connection, and the pauses between reconnections."""

import asyncio
import math
import random
import socket

import pytest
from pika.adapters.utils.connection_workflow import AMQPConnector

from tests.rigs import Proxy, eventually
from tests.rigs.descriptors import no_descriptors
from tidegate.errors import BrokerError
from tidegate_rabbitmq import connector

from .support import on_classic

pytestmark = on_classic


@pytest.fixture
def pauses(monkeypatch):
    """Takes the jitter out, so that each pause is the longest that it may be. Lists them."""
    drawn = []
    monkeypatch.setattr(random, "uniform", lambda _, longest: drawn.append(longest) or longest)
    return drawn


async def cut(proxy, broker):
    """End the adapter's connections, and return the seconds until it has new ones."""
    now, keeping = asyncio.get_running_loop().time, broker._connector
    link, began = await keeping.ready(), now()
    proxy.cut()
    await link.lost
    await keeping.ready()
    return now() - began


async def test_connections_that_keep_ending_at_once_are_opened_ever_later(rig, pauses, monkeypatch):
    monkeypatch.setattr(connector, "_SHORT_LIFE", math.inf)
    proxy = await rig.proxy()
    broker = rig.broker(proxy.url)
    await broker.connect(rig.group)
    outages = [await cut(proxy, broker) for _ in range(5)]
    assert pauses == [0.1, 0.2, 0.4, 0.8]
    assert all(outage >= pause for outage, pause in zip(outages[1:], pauses, strict=True))


async def test_a_connection_that_lasted_starts_the_pauses_afresh(rig, pauses, monkeypatch):
    proxy = await rig.proxy()
    broker = rig.broker(proxy.url)
    await broker.connect(rig.group)
    for short_life in math.inf, math.inf, math.inf, 0, math.inf:
        monkeypatch.setattr(connector, "_SHORT_LIFE", short_life)
        await cut(proxy, broker)
    assert pauses == [0.1, 0.2, 0.1]


class Interrupting(Proxy):
    """Lets the first connection open, and meets the second with a fault that lasts `seconds`."""

    def __init__(self, url, fault, seconds):
        super().__init__(url)
        self._fault, self._seconds, self._count = getattr(self, fault), seconds, 0

    async def _serve(self, *streams):
        self._count += 1
        if self._count == 2:
            self._fault()
            asyncio.get_running_loop().call_later(self._seconds, self.heal)
        await super()._serve(*streams)


@pytest.mark.parametrize("fault", ["black_hole", "refuse"])
async def test_an_interruption_after_the_first_connection_is_waited_out(rig, fault):
    async with Interrupting(rig.url, fault, 1.5) as proxy:
        broker = rig.broker(f"{proxy.url}?stack_timeout=1")
        await broker.connect(rig.group)
        await broker.publish(await rig.source(), b"sent", None, [])


async def test_an_interruption_that_goes_on_ends_the_start(rig, monkeypatch):
    monkeypatch.setattr(connector, "_START_PATIENCE", 0.5, raising=False)
    async with Interrupting(rig.url, "refuse", 60) as proxy, asyncio.timeout(10):
        with pytest.raises(BrokerError, match=f"Cannot connect to RabbitMQ at .*{proxy.port}"):
            await rig.broker(proxy.url).connect(rig.group)


async def test_a_reset_just_after_the_tcp_handshake_fails_that_attempt_at_once(rig, monkeypatch, caplog):
    proxy, connected = await rig.proxy(), AMQPConnector._on_tcp_connection_done
    broker = rig.broker(proxy.url)
    await broker.connect(rig.group)

    def reset_once(attempt, error):
        monkeypatch.undo()
        attempt._sock.close()
        attempt._sock = socket.socket()
        connected(attempt, error)

    monkeypatch.setattr(AMQPConnector, "_on_tcp_connection_done", reset_once)
    await cut(proxy, broker)
    assert "not connected. Still trying" in caplog.text
    assert "Traceback" not in caplog.text


async def test_reconnecting_outlasts_a_lack_of_file_descriptors(rig, caplog):
    proxy = await rig.proxy()
    broker = rig.broker(proxy.url)
    await broker.connect(rig.group)
    with no_descriptors():
        proxy.cut()
        await eventually(lambda: "Too many open files. Still trying" in caplog.text, "a failed attempt", 5)
    await broker._connector.ready()
