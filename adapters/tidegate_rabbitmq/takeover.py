"""Restoring an ordered queue's order when it changes hands.

A quorum queue puts returned messages behind those that were returned before and not taken since. So a
short-lived owner rotates them. Every owner reads from the front, which means that an earlier message was
delivered at least as often as a later one: sorting all the returned ones by that count undoes the rotation.

An owner that took them all and then died gives them back in the order in which it got them, so only those
that had been returned to it need sorting. The counts of the rest may mislead: a node that returns is
charged for some again. The front queue is sorted whole all the same: the channels of a dying owner close one
by one, so its `tether` may take the first message that comes back, and return it last.

Whatever is taken counts as returned the next time. So an owner notes what it gives back, and one that finds
just that takes no more.
"""

import asyncio
import contextlib
import hashlib
import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator

from tidegate.errors import BrokerError
from tidegate.reasons import Reason
from tidegate_rabbitmq.copies import wrap
from tidegate_rabbitmq.epoch import Epoch
from tidegate_rabbitmq.feed import Feed
from tidegate_rabbitmq.lane import read_record
from tidegate_rabbitmq.link import Depth
from tidegate_rabbitmq.message import RabbitMessage
from tidegate_rabbitmq.tether import TETHERED
from tidegate_rabbitmq.topology import Kind

# After a broker crash a classic queue calls every message redelivered. An owner holds up to twice its
# read-ahead, and by default that stays far below these.
_MAX_MESSAGES = 50_000
_MAX_BYTES = 256 << 20
# Each step leaves a cancelled consumer that holds messages, and older brokers give back those of more than 32
# in the order of a hash. Steps of half of what was taken, within these bounds, reach either limit in about
# 20. A step is also the most new messages that are taken along, to find where the returned ones end.
_STEP_MESSAGES = (128, 8192)
_STEP_BYTES = (4 << 20, 32 << 20)
# The lock and the held messages are freed by the same event, but by different processes of the broker.
_RELEASE_PAUSES = (0.01, 0.05, 0.2, 0.5, 1)
# Each queue hears by itself that a node is back, and then takes a moment to find its consumers gone.
_NODE_RETURNING = 3.0


async def feed_depth(epoch: Epoch, feed: Feed, kind: Kind) -> Depth:
    """A depth that is not doubtful, which may take a consumer of the feed's own. That one is left out."""
    while (depth := await epoch.link.depth(feed.queue)) and kind == "quorum" and depth.doubtful:
        if epoch.ending.done():
            raise BrokerError(f"RabbitMQ does not say how many messages {feed.queue!r} holds")
        await (asyncio.sleep(_RELEASE_PAUSES[1]) if feed.consumer.prefetch else feed.attach())
    if depth and feed.consumer.prefetch:
        # A message on its way to that consumer is not in the count, and comes before this reply.
        await feed.channel.call(feed.channel.pika.basic_qos)
        return depth._replace(consumers=depth.consumers - 1)
    return depth or Depth(0, 0)


async def begin_takeover(epoch: Epoch) -> None:
    """Wait until the last owner's `tether` has gone, and learn whether it died after a whole takeover."""
    front = epoch.topology.front.name
    await _outwait(epoch, front, lambda: epoch.link.sure_depth(front), "quorum")
    epoch.follows_whole = epoch.state.values.get(TETHERED) is True
    if epoch.follows_whole and not epoch.link.blocked:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(epoch.state.store({TETHERED: None}), _RELEASE_PAUSES[-1])


async def take_returned(epoch: Epoch, feed: Feed, kind: Kind) -> list[RabbitMessage]:
    """What earlier owners held, and maybe a few more, in its first order, once the last has let go."""
    with _collecting(epoch, feed, kind) as taken:
        await _outwait(epoch, feed.queue, lambda: feed_depth(epoch, feed, kind), kind)
        # A classic source keeps its order, so it is only searched for messages that come before a lane's.
        if kind == "quorum" or feed.queue != epoch.topology.source.name or _marks_ahead(epoch):
            await _pull(epoch, feed, kind, taken)
    return taken


async def move_to_front(epoch: Epoch, source: Feed) -> None:
    """Messages near the delivery limit move to the front queue, which has none."""
    at_risk = []
    while source.stock.waiting and epoch.at_risk(source.stock.waiting[0]):
        at_risk.append(source.stock.pop())
    if at_risk:
        copies = [wrap(message, None, mark=message.fingerprint()) for message in at_risk]
        await epoch.rescue(epoch.topology.front, at_risk, copies)


async def take_front(epoch: Epoch, front: Feed) -> None:
    with _collecting(epoch, front, "quorum") as taken:
        await _pull(epoch, front, "quorum", taken, everything=True)
    for message in taken:
        message.redelivered = True
    front.stock.add(taken)


def note_held(epoch: Epoch, feed: Feed, kind: Kind) -> None:
    """Call it just before the feed's messages are given back."""
    if held := feed.unacked.values():
        epoch.state.put({_note_key(feed): [len(held), _digest(epoch, kind, held, 1)]})


def _note_key(feed: Feed) -> str:
    return f"held {feed.queue}"


def _read_note(epoch: Epoch, feed: Feed) -> tuple[int, str]:
    match epoch.state.values.get(_note_key(feed)):
        case [int(count), str(digest)]:
            return count, digest
    return 0, ""


def _digest(epoch: Epoch, kind: Kind, messages: Iterable[RabbitMessage], charge: int) -> str:
    """It differs once another owner has taken any of them from a quorum queue, or has opened a lane."""
    seen = [(each.fingerprint(), each.deliveries + charge if kind == "quorum" else 0) for each in messages]
    return hashlib.sha256(ascii((sorted(seen), sorted(_marks_ahead(epoch)))).encode()).hexdigest()[:20]


@contextlib.contextmanager
def _collecting(epoch: Epoch, feed: Feed, kind: Kind) -> Iterator[list[RabbitMessage]]:
    """A list of what arrives meanwhile, which is in its first order afterwards."""
    taken: list[RabbitMessage] = []
    arrived, feed.on_arrival = feed.on_arrival, lambda _, messages: taken.extend(messages)
    yield taken
    feed.on_arrival = arrived
    if kind == "quorum":
        in_order = epoch.follows_whole and feed.queue != epoch.topology.front.name
        again = itertools.takewhile(lambda message: message.deliveries > 1 or not in_order, taken)
        rotated = sorted(again, key=lambda message: -message.deliveries)
        taken[: len(rotated)] = rotated


async def _pull(
    epoch: Epoch, feed: Feed, kind: Kind, taken: list[RabbitMessage], *, everything: bool = False
) -> None:
    consumer, size, step = feed.consumer, 0, 1
    count, digest = (0, "") if everything else _read_note(epoch, feed)
    while (ready := (await feed_depth(epoch, feed, kind)).messages) or (consumer.prefetch and consumer.full):
        if consumer.prefetch:
            # Its message may have come before the last owner let go, so it does not show the end.
            await feed.pull(1)
            continue
        before, arrivals = len(taken), feed.arrivals
        if before == count and digest == _digest(epoch, kind, taken, 0):
            break
        await feed.pull(min(ready, step, count - before if count > before else step))
        size += sum(message.size for message in taken[before:])
        if feed.arrivals == arrivals:
            break
        if len(taken) == before:
            # Only probes came.
            continue
        if not everything and (not taken[-1].redelivered or len(taken) >= _MAX_MESSAGES or size > _MAX_BYTES):
            break
        fitting = int(_half(size, *_STEP_BYTES) / (feed.size + 1))
        step = max(min(step * 4, _half(len(taken), *_STEP_MESSAGES), fitting), 1)


def _half(amount: int, least: int, most: int) -> int:
    return min(max(amount // 2, least), most)


def _marks_ahead(epoch: Epoch) -> list[str]:
    return [mark for value in epoch.state.values.values() for mark in read_record(value)[1]]


async def _outwait(epoch: Epoch, queue: str, depth: Callable[[], Awaitable[Depth]], kind: Kind) -> None:
    """A quorum queue may keep messages for a consumer whose node is down. Reading on would pass them."""
    for pause in _RELEASE_PAUSES:
        if not (await depth()).consumers:
            return
        await asyncio.sleep(pause)
    if kind != "quorum":
        return
    detail = (
        f"{queue!r} has another consumer, which may hold earlier messages. "
        "Stop it, or if its RabbitMQ node is down, start that node again"
    )
    # An earlier attempt's fault has the same reason, and would keep this one out of the log.
    epoch.sink.trouble(Reason.UNREADABLE, None)
    try:
        while not epoch.ending.done() and (await depth()).consumers:
            epoch.sink.trouble(Reason.UNREADABLE, detail)
            await asyncio.sleep(_RELEASE_PAUSES[-1])
        await asyncio.wait([epoch.ending], timeout=_NODE_RETURNING)
    finally:
        epoch.sink.trouble(Reason.UNREADABLE, None)
