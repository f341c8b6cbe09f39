"""Reconnecting, with a stand-in for the link and a virtual clock."""

import asyncio

import pytest

from tidegate.errors import BrokerError
from tidegate_rabbitmq import connector


@pytest.mark.looptime
@pytest.mark.parametrize(("lasts", "counts"), [(0.02, range(30, 120)), (5.5, [11])])
async def test_only_links_that_keep_ending_at_once_are_opened_after_a_pause(monkeypatch, lasts, counts):
    loop, links = asyncio.get_running_loop(), []

    class Link:
        address = "nowhere"

        def __init__(self, options=None):
            self.options, self.lost = self, loop.create_future()
            loop.call_later(lasts, self.lost.set_result, BrokerError("INTERNAL_ERROR"))
            links.append(self)

        async def open(self, group):
            return self

        async def close(self): ...

    monkeypatch.setattr(connector, "Link", Link)
    keeping = connector.Connector(Link(), "g")
    await asyncio.sleep(60)
    await keeping.close()
    assert len(links) in counts
