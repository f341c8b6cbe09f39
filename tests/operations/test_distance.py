"""Commands whose broker is in another zone or region."""

import asyncio

import pytest

from tests.rigs import on
from tidegate import App
from tidegate.operations.resolving import FixedRate

from .support import now


@on("kafka")
async def test_a_check_looks_at_its_sources_together(rig):
    proxy = await rig.proxy()
    proxy.delay = 0.02
    app = App(proxy.url, group=rig.group)

    @app.handler([rig.name() for _ in range(20)])
    async def handle(body: bytes): ...

    assert len((await app.examine()).problems) == 20
    assert proxy.trips < 20


@pytest.mark.looptime(noop_cycles=0)
@pytest.mark.parametrize("takes", [0.02, 0.3, 1.2])
async def test_a_redrive_keeps_its_rate_however_long_a_batch_takes(takes):
    pace, began, sent = FixedRate(200), now(), 0
    while now() < began + 60:
        sent += await pace.next_batch(print)
        await asyncio.sleep(takes)
    assert 190 <= sent / (now() - began) <= 201


@pytest.mark.looptime(noop_cycles=0)
async def test_a_redrive_does_not_make_up_for_a_stall():
    pace = FixedRate(200)
    for takes in 0.01, 0.01, 5, 0.01, 0.01:
        assert await pace.next_batch(print) == 20
        await asyncio.sleep(takes)
