"""The pauses between reconnections."""

import asyncio
import math
import random

import pytest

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
