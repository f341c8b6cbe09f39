"""Makes the next owner of an ordered quorum queue wait while this owner's node is down.

When a dead node returns, a quorum queue hands messages to its consumers for a moment, before it finds them
gone. An owner that was reading by then would pass those. It cannot see such consumers, but it can see a
cancelled one that holds a message. So each owner keeps one of those on the front queue, holding a probe.
"""

import asyncio

from tidegate_rabbitmq.copies import PROBE
from tidegate_rabbitmq.epoch import Epoch
from tidegate_rabbitmq.message import RabbitMessage

TETHERED = "tethered"
"""The state key that an owner leaves set if it dies."""


async def tether(epoch: Epoch) -> None:
    """Runs until it is cancelled. The front queue must have no message ready."""
    queue, channel = epoch.topology.front, epoch.link.channel()
    probes: asyncio.Queue[RabbitMessage] = asyncio.Queue()
    channel.receive(lambda arrived: probes.put_nowait(arrived[-1]))
    channel.on_lost = epoch.lose
    held = 0
    epoch.state.put({TETHERED: True})
    try:
        consumer = await channel.consume(queue.name, 1)
        while True:
            await epoch.insist(lambda: epoch.copy(queue, [PROBE]))
            probe = await probes.get()
            await channel.call(channel.pika.basic_cancel, consumer)
            # This one is the anchor: see `Feed`.
            consumer = await channel.consume(queue.name, 1)
            if held:
                channel.ack(held)
            held = probe.tag
            await asyncio.sleep(epoch.link.options.consumer_timeout / 4)
    finally:
        epoch.state.put({TETHERED: None})
        if held:
            channel.ack(held)
        channel.close()
