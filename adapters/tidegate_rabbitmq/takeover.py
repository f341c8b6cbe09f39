"""Restoring an ordered queue's order when it changes hands.

A quorum queue puts returned messages behind those that were returned before and not taken since. So a
short-lived owner rotates them. Every owner reads from the front, which means that an earlier message was
delivered at least as often as a later one: sorting all the returned ones by that count undoes the rotation.
"""

import asyncio

from tidegate.reasons import Reason
from tidegate_rabbitmq.copies import wrap
from tidegate_rabbitmq.epoch import Epoch
from tidegate_rabbitmq.feed import Feed
from tidegate_rabbitmq.lane import read_record
from tidegate_rabbitmq.message import RabbitMessage
from tidegate_rabbitmq.topology import Kind

# After a broker crash a classic queue calls every message redelivered. An owner holds up to twice its
# read-ahead, and by default that stays far below these.
_MAX_MESSAGES = 50_000
_MAX_BYTES = 256 << 20
_STEP_BYTES = 4 << 20
_MAX_STEP = 2000
# The lock and the held messages are freed by the same event, but by different processes of the broker.
_RELEASE_PAUSES = (0.01, 0.05, 0.2, 0.5, 1)


async def take_returned(epoch: Epoch, feed: Feed, kind: Kind, *, everything: bool = False) -> None:
    """Put what earlier owners held, and maybe a few more, into `feed.stock.waiting` in its first order."""
    taken: list[RabbitMessage] = []
    arrived, feed.on_arrival = feed.on_arrival, lambda _, messages: taken.extend(messages)
    budget, step = _MAX_BYTES, 1
    while count := min(await epoch.link.count(feed.queue), step):
        before = len(taken)
        await feed.pull(count)
        budget -= sum(len(message.body) for message in taken[before:])
        if len(taken) == before:
            break
        if not everything and (not taken[-1].redelivered or len(taken) >= _MAX_MESSAGES or budget < 0):
            break
        step = max(min(step * 4, _MAX_STEP, int(_STEP_BYTES / (feed.size + 1))), 1)
    feed.on_arrival = arrived
    if kind == "quorum":
        taken.sort(key=lambda message: -message.deliveries)
    feed.stock.add(taken)


async def take_source(epoch: Epoch, source: Feed, kind: Kind) -> None:
    """Messages near the delivery limit move to the front queue, which has none."""
    for pause in _RELEASE_PAUSES:
        depth = await epoch.link.depth(source.queue)
        if not depth or not depth.consumers:
            break
        await asyncio.sleep(pause)
    else:
        if kind == "quorum":
            await _outwait_others(epoch, source.queue)
    # A classic queue keeps its order, so it is only searched for messages that come before a lane's.
    if kind == "quorum" or any(read_record(value)[1] for value in epoch.state.values.values()):
        await take_returned(epoch, source, kind)
    at_risk = []
    while kind == "quorum" and source.stock.waiting and epoch.at_risk(source.stock.waiting[0]):
        at_risk.append(source.stock.pop())
    if at_risk:
        copies = [wrap(message, None, mark=message.fingerprint()) for message in at_risk]
        await epoch.insist(lambda: epoch.copy(epoch.topology.front, copies))
        for message in at_risk:
            source.release(message)


async def _outwait_others(epoch: Epoch, queue: str) -> None:
    """A quorum queue may keep messages for a consumer whose node is down. Reading on would pass them."""
    detail = (
        f"{queue!r} has another consumer, which may hold earlier messages. "
        "Stop it, or if its RabbitMQ node is down, start that node again"
    )
    # An earlier attempt's fault has the same reason, and would keep this one out of the log.
    epoch.sink.trouble(Reason.UNREADABLE, None)
    try:
        while not epoch.ending.done() and (depth := await epoch.link.depth(queue)) and depth.consumers:
            epoch.sink.trouble(Reason.UNREADABLE, detail)
            await asyncio.sleep(_RELEASE_PAUSES[-1])
    finally:
        epoch.sink.trouble(Reason.UNREADABLE, None)


async def take_front(epoch: Epoch) -> Feed | None:
    if not await epoch.link.count(epoch.topology.front.name):
        return None
    front = epoch.open(epoch.topology.front.name, ordered=True)
    await take_returned(epoch, front, "quorum", everything=True)
    for message in front.stock.waiting:
        message.redelivered = True
    return front
