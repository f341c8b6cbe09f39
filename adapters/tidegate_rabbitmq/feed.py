"""One queue read on one channel: its prefetch, what is held, and the acks."""

import asyncio
import bisect
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Literal

from tidegate.errors import BrokerError
from tidegate_rabbitmq.channel import Channel, ignore
from tidegate_rabbitmq.copies import is_probe, unwrap
from tidegate_rabbitmq.message import RabbitMessage
from tidegate_rabbitmq.properties import find_number
from tidegate_rabbitmq.stock import Stock

MAX_PREFETCH = 0xFFFF
# Acks wait this long for company, unless a quarter of the window is waiting.
_ACK_DELAY = 0.002
# Lanes confirm their copies in turn, which leaves gaps among the tags. The broker searches its unacked
# messages for each single ack, so those wait this long for the gaps to close. Not on an ordered queue, where
# a crash could then repeat a key's message without its later ones.
_GAP_TIME = 0.5
# How long acks are withheld so that a window fills. 20 ms does it on a backlogged queue; an ordered queue
# cannot be cancelled without, so it waits as long as the promise of a prompt ack comfortably allows.
_FILL_TIME, _ORDERED_FILL_TIME = 0.02, 0.25
# A window is changed when it is off by this factor, since each change stalls the queue for a few ms.
_TOLERANCE = 1.5
# The mean size follows about this many messages.
_SIZE_MEMORY = 64
# Past 32 unapplied commands, a channel keeps a quorum queue's acks to itself, and drops them if it closes.
# The other half is margin for commands that the channel sends of its own accord.
_SAFE_COMMANDS = 16
# How long a stop waits for a slow queue to fill a window. It leaves time to record what is held.
_BACKLOG_FILL_TIME = 2.5

_Mode = Literal["idle", "pulling", "steady", "changing"]
"""What moves the window: nothing, a `pull`, or `aim`, which finds it right or is changing it."""


class Feed:
    """A consumer's prefetch is fixed, so a new window takes a new consumer.

    Cancelling a quorum queue's consumer charges and reorders the messages that are in transit. None are
    when its window is full, so acks are withheld until then. Held messages stay held, on top of the new
    window.

    When a node dies, a quorum queue never gives back what a channel held through cancelled consumers alone.
    So a feed that holds messages and wants no more keeps an *anchor*: a consumer with a window of one.

    An ack has no reply. But a quorum queue answers a consume or a cancel only after applying what came
    before it, and by its next reply the channel has passed on any acks that it had kept back.
    """

    def __init__(
        self, channel: Channel, queue: str, source: str, *, ordered: bool, copies: bool, quorum: bool
    ) -> None:
        self.channel = channel
        self.queue = queue
        self.unacked: dict[int, RabbitMessage] = {}
        """By tag, oldest first: all that arrived and was not released."""
        self.stock = Stock()
        self.size = 0.0
        """The mean bytes of recent messages, or 0 before the first."""
        self.arrivals = 0
        self.copying = 0
        """How many are on their way to a lane."""
        self.prefetch = 0
        """Of the present consumer, or 0 without one."""
        self.arguments: Callable[[], dict[str, Any]] = dict
        self.on_arrival: Callable[[Feed, list[RabbitMessage]], None] = ignore
        self.on_acks: Callable[[], None] = ignore
        self._source, self._ordered, self._copies, self._quorum = source, ordered, copies, quorum
        self._loop = asyncio.get_running_loop()
        self._window = self._limit = self._used = self._last_tag = self._retired_tag = 0
        self._consumer = ""
        self._starts: list[int] = []
        """The last tag before each consumer."""
        self._anchored = False
        """Whether the present consumer is an anchor."""
        self._mode: _Mode = "idle"
        self._change: asyncio.Task[None] | None = None
        self._filled = asyncio.Event()
        self._released: list[int] = []
        self._ack_at = 1
        self._timer: asyncio.Handle | None = None
        self._ages: deque[tuple[int, float]] = deque()
        self._commands = 0
        """What the acks since the last consume or cancel make for the queue."""
        self._gaps_since = math.inf
        channel.receive(self._on_messages)

    @property
    def full(self) -> bool:
        return self._used >= self.prefetch

    @property
    def answered(self) -> bool:
        """Whether the queue has taken a consumer of this feed."""
        return bool(self._consumer)

    @property
    def held(self) -> int:
        """How many the sink has, or gave up and are still being copied."""
        return len(self.unacked) - self.stock.pending - self.stock.shelved

    def consumers(self) -> int:
        """As a quorum queue counts them: the present one, and cancelled ones that still hold messages."""
        holding = {bisect.bisect_left(self._starts, tag) for tag in self.unacked}
        return len(holding | {len(self._starts)} if self.prefetch else holding)

    def aim(self, window: int, limit: int) -> None:
        """Move towards a prefetch of `window`, but open no consumer while `limit` messages are held."""
        self._window, self._limit = min(window, MAX_PREFETCH), limit
        prefetch = self.prefetch
        fits = prefetch / _TOLERANCE <= self._window <= prefetch * _TOLERANCE
        steady = not prefetch or fits or (self._anchored and self._only_holds())
        self._mode = "steady" if steady else "changing"
        self._advance()

    def top_up(self) -> None:
        """Take a new window if stuck messages fill this one."""
        if self.prefetch and self.full and not self._released and self._wants_more():
            self._start_change()

    def release(self, message: RabbitMessage) -> None:
        """Ack it soon. A repeat, or a message of a closed feed, does nothing."""
        if self.unacked.pop(message.tag, None) is None:
            return
        released = self._released
        released.append(message.tag)
        if len(released) == self._ack_at and self._mode != "changing":
            self._schedule(0)
        elif self._timer is None:
            self._schedule(self._fill_time() if self._mode == "changing" else _ACK_DELAY)

    async def attach(self) -> None:
        """Open a consumer for one message. It stays until that has come."""
        await self._consume(1)

    async def pull(self, count: int) -> None:
        """Fetch `count` messages known to be ready, or the one of `attach`, and leave no consumer."""
        # The ack of a probe would open the window again, so it waits.
        self._mode = "pulling"
        if not self.prefetch:
            await self._consume(count)
        # Only another consumer can keep the window from filling.
        while not self.full:
            arrivals = self.arrivals
            if not await self._fill(5) and arrivals == self.arrivals:
                break
        await self._cancel()
        self._mode = "idle"
        self._send_acks()

    def oldest(self, now: float) -> float:
        """Seconds for which the oldest message has been held, to the precision of these calls."""
        ages = self._ages
        if not ages or ages[-1][0] != self._last_tag:
            ages.append((self._last_tag, now))
        first = next(iter(self.unacked), self._last_tag)
        while ages[0][0] < first:
            ages.popleft()
        return now - ages[0][1] if self.unacked else 0

    async def stop(self) -> None:
        """Stop arrivals where that is safe, and send the acks."""
        self._window, self._mode = 0, "idle"
        self.on_acks = ignore
        self._unschedule()
        if self._change:
            await asyncio.wait([self._change])
            self._unschedule()
        if self.prefetch:
            await self._stop_arrivals()
        self._send_acks()
        if self._acks_in_doubt() and not self.prefetch:
            # Only for the reply. Its message, if there is one, is given back with the rest.
            await self._consume(1)
            await self._stop_arrivals()

    async def close(self) -> None:
        """Give back what is not acked."""
        if self.prefetch and await self._runs_dry():
            # To cancel this consumer, or to share with a second, could reorder what arrives just then. So
            # the one that is opened for its reply outranks it, and never fills.
            self.channel.receive(ignore)
            await self.channel.consume(self.queue, MAX_PREFETCH, arguments={"x-priority": 1})
        elif self.prefetch and self.full:
            await self._cancel()
        await self.channel.call(self.channel.pika.basic_qos)
        self.abandon()
        await self.channel.closed()

    def abandon(self) -> None:
        self._unschedule()
        self._window, self._mode = 0, "idle"
        self.unacked.clear()
        self.stock.clear()
        self.channel.close()

    def _on_messages(self, messages: list[RabbitMessage]) -> None:
        unacked, source, size = self.unacked, self._source, 0
        for message in messages:
            message.feed = self
            message.queue = source
            unacked[message.tag] = message
            size += len(message.body) + len(message.encoded)
            if message.redelivered:
                message.deliveries = find_number(message.encoded, b"x-delivery-count") or 0
        count = len(messages)
        weight = min(self.arrivals, _SIZE_MEMORY)
        self.size = (self.size * weight + size) / (weight + count)
        self.arrivals += count
        self._used += count
        self._last_tag = messages[-1].tag
        if self.full:
            self._filled.set()
        self.on_arrival(self, self._unwrap(messages) if self._copies else messages)
        self._advance()

    def _unwrap(self, messages: list[RabbitMessage]) -> list[RabbitMessage]:
        kept = []
        for message in messages:
            if unwrap(message) or not is_probe(message):
                kept.append(message)
            else:
                self.release(message)
        return kept

    def _advance(self) -> None:
        if not self.prefetch:
            if self._wants_consumer():
                self._start_change()
        elif self._mode == "changing":
            if self.full:
                self._start_change()
            elif self._timer is None and self._must_stop():
                self._schedule(_FILL_TIME)

    def _start_change(self) -> None:
        if not self._change and not self.channel.error:
            self._change = asyncio.create_task(self._change_window(), eager_start=False)

    async def _change_window(self) -> None:
        try:
            if self._quorum and self.prefetch and self.full and self._wants_consumer():
                # A full consumer gets nothing more, so the next opens first, and there is always one.
                old = self._consumer
                await self._consume_next()
                await self.channel.call(self.channel.pika.basic_cancel, old)
                self._send_acks()
            else:
                if self.prefetch:
                    await self._cancel()
                self._send_acks()
                await self._consume_next()
        except BrokerError as error:
            self.channel.on_lost(error)
            return
        finally:
            self._change = None
        if self._released:
            self._schedule(0)
        if self._steered():
            self.aim(self._window, self._limit)
        self.on_acks()

    async def _consume_next(self) -> None:
        self._anchored = self._needs_anchor()
        if self._anchored or self._wants_more():
            await self._consume(1 if self._anchored else self._window)

    async def _consume(self, prefetch: int) -> None:
        self._retired_tag, self._used, self.prefetch = self._last_tag, 0, prefetch
        del self._starts[: max(bisect.bisect_left(self._starts, next(iter(self.unacked), math.inf)) - 1, 0)]
        self._starts.append(self._last_tag)
        self._ack_at = max(prefetch // 4, 1)
        earlier = self._commands
        self._consumer = await self.channel.consume(self.queue, prefetch, arguments=self.arguments())
        self._commands -= earlier

    async def _cancel(self) -> None:
        earlier = self._commands
        await self.channel.call(self.channel.pika.basic_cancel, self._consumer)
        self._commands -= earlier
        self.prefetch = 0

    async def _stop_arrivals(self) -> None:
        await self._fill(_FILL_TIME * 2)
        await self._runs_dry()
        if self.full or not self._ordered:
            await self._cancel()

    async def _runs_dry(self) -> bool:
        """With acks in doubt, wait until the window fills or the queue says that it is empty.

        A window stays open also while a slow queue has yet to apply the acks that opened it.
        """
        channel, deadline = self.channel, time.monotonic() + _BACKLOG_FILL_TIME
        while self._acks_in_doubt() and not self.full and time.monotonic() < deadline:
            reply = await channel.call(channel.pika.queue_declare, queue=self.queue, passive=True)
            # A queue that is too slow to count leaves out this consumer too.
            if reply.consumer_count and not reply.message_count:
                return True
            await self._fill(_FILL_TIME)
        return False

    def _acks_in_doubt(self) -> bool:
        return self._quorum and self._commands > _SAFE_COMMANDS

    async def _fill(self, timeout: float) -> bool:
        self._filled.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0 if self.full else timeout):
                await self._filled.wait()
        return self.full

    def _must_stop(self) -> bool:
        """A paused worker leaves a shared queue to the others, full window or not."""
        return self._mode == "changing" and bool(self.prefetch) and not self._window and not self._ordered

    def _wants_more(self) -> bool:
        return bool(self._window) and len(self.unacked) - self.stock.shelved < self._limit

    def _wants_consumer(self) -> bool:
        return self._wants_more() or self._needs_anchor()

    def _needs_anchor(self) -> bool:
        return self._quorum and self._steered() and self._only_holds()

    def _only_holds(self) -> bool:
        return bool(self.unacked) and not self._wants_more()

    def _steered(self) -> bool:
        return self._mode in {"steady", "changing"}

    def _fill_time(self) -> float:
        return _ORDERED_FILL_TIME if self._ordered else _FILL_TIME

    def _schedule(self, delay: float) -> None:
        self._unschedule()
        loop = self._loop
        self._timer = loop.call_later(delay, self._on_timer) if delay else loop.call_soon(self._on_timer)

    def _unschedule(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _on_timer(self) -> None:
        self._timer = None
        if self._change or self._mode == "pulling":
            return
        if self._must_stop():
            self._start_change()
        else:
            self._send_acks(patient=bool(self.copying) and self._mode != "changing" and not self._ordered)
            self._advance()
            self.on_acks()

    def _send_acks(self, *, patient: bool = False) -> None:
        tags, self._released = self._released, []
        if not tags:
            return
        tags.sort()
        contiguous = bisect.bisect(tags, next(iter(self.unacked), tags[-1]))
        now = time.monotonic()
        self._gaps_since = min(self._gaps_since, now)
        if patient and 0 < len(tags) - contiguous < self.prefetch // 2 and now < self._gaps_since + _GAP_TIME:
            tags, self._released = tags[:contiguous], tags[contiguous:]
            self._schedule(_FILL_TIME)
            if not tags:
                return
        else:
            self._gaps_since = math.inf
        self._used -= len(tags) - bisect.bisect(tags, self._retired_tag)
        self.channel.ack(tags[contiguous - 1] if contiguous else 0, tags[contiguous:])
        # An ack of many makes a command for each consumer that they came through.
        self._commands += len(tags) - contiguous + (len(self._starts) if contiguous else 0)
