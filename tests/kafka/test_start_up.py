"""Which failures a start waits out, and for how long."""

import asyncio
import time

import pytest

from tests.rigs import Proxy
from tidegate.errors import BrokerError
from tidegate_kafka import broker as adapter


async def through(rig, proxy):
    broker = rig.broker(f"{proxy.url}?request_timeout=1")
    await broker.connect(rig.group)
    return broker


async def test_listing_sources_outwaits_a_stall(rig):
    source, proxy = await rig.source(), await rig.proxy()
    broker = await through(rig, proxy)
    proxy.black_hole()
    asyncio.get_running_loop().call_later(1.5, proxy.heal)
    assert source in await broker.sources()


async def test_a_stall_that_goes_on_ends_the_start_with_its_cause(rig, monkeypatch):
    monkeypatch.setattr(adapter, "_BRIEF_PATIENCE", 1.5, raising=False)
    monkeypatch.setattr(adapter, "_WORKER_PATIENCE", 1.5, raising=False)
    source, proxy = await rig.source(), await rig.proxy()
    broker = await through(rig, proxy)
    proxy.black_hole()
    for step in lambda: rig.subscribe(broker, source), lambda: through(rig, proxy):
        began = time.monotonic()
        with pytest.raises(BrokerError, match=f"{proxy.port}: no answer in 1 s"):
            await step()
        assert 1.5 < time.monotonic() - began < 10


async def test_a_wrong_advertised_address_is_not_waited_for(rig):
    source, wrong = await rig.source(), await rig.proxy()
    wrong.refuse()
    async with Proxy(rig.url) as proxy:
        proxy.port = wrong.port
        broker = await through(rig, proxy)
        async with asyncio.timeout(10):
            with pytest.raises(BrokerError, match=str(wrong.port)):
                await rig.subscribe(broker, source)
