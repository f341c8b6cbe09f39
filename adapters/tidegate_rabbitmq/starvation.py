"""Notices a consumer to which a quorum queue has stopped delivering.

The acks that a queue's leader takes while it is cut off from the cluster are discarded afterwards. The queue
then finds the consumer's window full for good, while the worker finds it open. Only a new channel ends that.
"""

import asyncio
import contextlib

from tidegate.errors import BrokerError
from tidegate_rabbitmq.epoch import Epoch
from tidegate_rabbitmq.feed import Feed

# Two of these outlast the election of a leader.
_PERIOD = 10.0


async def watch_starvation(epoch: Epoch) -> None:
    """Raises once two looks in a row find messages ready that an open window does not get."""
    seen: dict[Feed, int] = {}
    starved: set[Feed] = set()
    while True:
        await asyncio.sleep(_PERIOD)
        # Any other open window may be in line behind a single active consumer.
        before, seen = seen, {feed: feed.arrivals for feed in epoch.feeds if feed.consumer.open_by_acks}
        quiet = [feed for feed, arrivals in seen.items() if arrivals == before.get(feed)]
        suspects = starved
        starved = {feed for feed in quiet if await _starves(epoch, feed, seen[feed])}
        for feed in starved & suspects:
            raise BrokerError(f"RabbitMQ has stopped delivering from {feed.queue!r}, which has messages")


async def _starves(epoch: Epoch, feed: Feed, arrivals: int) -> bool:
    ready = 0
    with contextlib.suppress(BrokerError):
        ready = await epoch.link.count(feed.queue)
    return ready > 0 and feed.consumer.open_by_acks and feed.arrivals == arrivals
