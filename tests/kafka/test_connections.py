"""Which requests are sent again when their connection closes."""

import asyncio

import pytest

from tidegate_kafka import options
from tidegate_kafka.connections import Connections, UnansweredError
from tidegate_kafka.protocol import NETWORK, MetadataRequest


@pytest.mark.parametrize("closed_by", ["peer", "timeout", "release"])
async def test_a_request_is_sent_again_only_if_the_other_end_closed_its_connection(rig, closed_by):
    proxy = await rig.proxy()
    (address,), settings = options.parse(proxy.url, {})
    connections = Connections(settings)

    def ask(timeout=None):
        return asyncio.create_task(connections.send(address, "shared", MetadataRequest([]), timeout))

    try:
        await ask()
        proxy.black_hole()
        waiting = [ask(), ask()]
        await asyncio.sleep(0)
        if closed_by == "timeout":
            with pytest.raises(UnansweredError):
                await ask(0.01)
        elif closed_by == "release":
            connections.release("shared")
        else:
            proxy.cut()
        proxy.heal()
        outcomes = await asyncio.gather(*waiting, return_exceptions=True)
        codes = [each.code if isinstance(each, Exception) else 0 for each in outcomes]
        assert codes == [0 if closed_by == "peer" else NETWORK] * 2
    finally:
        connections.close()
