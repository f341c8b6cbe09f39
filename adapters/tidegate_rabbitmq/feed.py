"""One queue read on one channel: what is held, when it is acked, and when the window changes."""

import asyncio
import bisect
import contextlib
import math
import time
from collections.abc import Callable
from typing import Literal

from tidegate.errors import BrokerError
from tidegate_rabbitmq.channel import Channel, ignore
from tidegate_rabbitmq.consumer import FILL_TIME, MAX_PREFETCH, Consumer
from tidegate_rabbitmq.copies import is_probe, unwrap
from tidegate_rabbitmq.message import RabbitMessage
from tidegate_rabbitmq.stock import Stock

# Acks wait this long for company, unless a quarter of the window is waiting.
_ACK_DELAY = 0.002
# Lanes confirm their copies in turn, which leaves gaps among the tags. The broker searches its unacked
# messages for each single ack, so those wait this long for the gaps to close. Not on an ordered queue, where
# a crash could then repeat a key's message without its later ones.
_GAP_TIME = 0.5
# An ordered queue cannot be cancelled unless its window is full, so its acks are withheld for longer.
_ORDERED_FILL_TIME = 0.25
# A window takes a round trip to fill. The wait for a distant or busy broker doubles up to this, which leaves
# an ack within its promised second.
_LONGEST_FILL_TIME = 0.8
# A window is changed when it is off by this factor, since each change stalls the queue for a few ms.
_TOLERANCE = 1.5
# The mean size follows about this many messages.
_SIZE_MEMORY = 64

_Mode = Literal["idle", "pulling", "steady", "changing"]
"""What moves the window: nothing, a `pull`, or `aim`, which finds it right or is changing it."""


class Feed:
    """A consumer's prefetch is fixed, so a new window takes a new consumer.

    Cancelling a quorum queue's consumer charges and reorders the messages that are in transit. None are
    when its window is full, so acks are withheld until then. Held messages stay held, on top of the new
    window.

    When a node dies, a quorum queue never gives back what a channel held through cancelled consumers alone.
    So a feed that holds messages and wants no more keeps an *anchor*: a consumer with a window of one.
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
        self.consumer = Consumer(channel, queue, self.unacked, quorum=quorum)
        self.on_arrival: Callable[[Feed, list[RabbitMessage]], None] = ignore
        self.on_acks: Callable[[], None] = ignore
        self._source, self._ordered, self._copies, self._quorum = source, ordered, copies, quorum
        self._loop = asyncio.get_running_loop()
        self._window = self._limit = 0
        self._anchored = False
        """Whether the present consumer is an anchor."""
        self._mode: _Mode = "idle"
        self._change: asyncio.Task[None] | None = None
        self._released: list[int] = []
        self._ack_at = 1
        self._timer: asyncio.Handle | None = None
        self._gaps_since = math.inf
        self._fill_time = self._least_fill_time = _ORDERED_FILL_TIME if ordered else FILL_TIME
        channel.receive(self._on_messages)

    @property
    def held(self) -> int:
        """How many the sink has, or gave up and are still being copied."""
        return len(self.unacked) - self.stock.pending - self.stock.shelved

    def aim(self, window: int, limit: int) -> None:
        """Move towards a prefetch of `window`, but open no consumer while `limit` messages are held."""
        self._window, self._limit = min(window, MAX_PREFETCH), limit
        prefetch = self.consumer.prefetch
        fits = prefetch / _TOLERANCE <= self._window <= prefetch * _TOLERANCE
        steady = not prefetch or fits or (self._anchored and self._only_holds())
        self._mode = "steady" if steady else "changing"
        if self._fill_time > self._least_fill_time and (steady or self._must_stop()):
            # The long wait under way is for a window that no longer has to fill.
            self._fill_time = self._least_fill_time
            self._schedule(FILL_TIME)
        self._advance()

    def top_up(self) -> None:
        """Take a new window if stuck messages fill this one."""
        if self.consumer.prefetch and self.consumer.full and not self._released and self._wants_more():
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
            self._schedule(self._fill_time if self._mode == "changing" else _ACK_DELAY)

    async def attach(self) -> None:
        """Open a consumer for one message. It stays until that has come."""
        await self._consume(1)

    async def pull(self, count: int) -> None:
        """Fetch `count` messages known to be ready, or the one of `attach`, and leave no consumer."""
        # The ack of a probe would open the window again, so it waits.
        self._mode = "pulling"
        if not self.consumer.prefetch:
            await self._consume(count)
        # Only another consumer can keep the window from filling.
        while not self.consumer.full:
            arrivals = self.arrivals
            with contextlib.suppress(TimeoutError):
                async with self.channel.wire.timeout(5):
                    await self.consumer.fill(None)
            if arrivals == self.arrivals:
                break
        await self.consumer.cancel()
        self._mode = "idle"
        self._send_acks()

    async def stop(self) -> None:
        """Stop arrivals where that is safe, and send the acks."""
        self._window, self._mode = 0, "idle"
        self.on_acks = ignore
        self._unschedule()
        try:
            if self._change:
                await asyncio.wait([self._change])
                self._unschedule()
            if self.consumer.prefetch:
                await self.consumer.stop(ordered=self._ordered)
        finally:
            # Also when the stop runs out of time, as it does behind deliveries on a narrow link.
            self._send_acks()
        if self.consumer.acks_in_doubt and not self.consumer.prefetch:
            # Only for the reply. Its message, if there is one, is given back with the rest.
            await self._consume(1)
            await self.consumer.stop(ordered=self._ordered)

    async def close(self) -> None:
        """Give back what is not acked."""
        await self.consumer.flush()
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
            size += message.size
            if message.redelivered:
                message.count_deliveries()
        count = len(messages)
        weight = min(self.arrivals, _SIZE_MEMORY)
        self.size = (self.size * weight + size) / (weight + count)
        self.arrivals += count
        self.consumer.arrived(count, messages[-1].tag)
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
        if not self.consumer.prefetch:
            if self._wants_consumer():
                self._start_change()
        elif self._mode == "changing":
            if self.consumer.full:
                self._start_change()
            elif self._timer is None and self._must_stop():
                self._schedule(FILL_TIME)

    def _start_change(self) -> None:
        if not self._change and not self.channel.error:
            self._change = asyncio.create_task(self._change_window(), eager_start=False)

    async def _change_window(self) -> None:
        try:
            if self._quorum and self.consumer.prefetch and self.consumer.full and self._wants_consumer():
                # A full consumer gets nothing more, so the next opens first, and there is always one.
                old = self.consumer.tag
                await self._consume_next()
                await self.channel.call(self.channel.pika.basic_cancel, old)
                self._send_acks()
            else:
                if self.consumer.prefetch:
                    await self.consumer.cancel()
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
        self._ack_at, self._fill_time = max(prefetch // 4, 1), self._least_fill_time
        await self.consumer.open(prefetch)

    def _must_stop(self) -> bool:
        """A paused worker leaves a shared queue to the others, full window or not."""
        return (
            self._mode == "changing"
            and bool(self.consumer.prefetch)
            and not self._window
            and not self._ordered
        )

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

    def _may_fill_later(self) -> bool:
        """Whether messages flow through a window that is too small, or pile up in one that is too large."""
        if self._window > self.consumer.prefetch:
            return len(self._released) > 1
        return len(self.unacked) > self._window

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
            changing = self._mode == "changing"
            longer = min(2 * self._fill_time, _LONGEST_FILL_TIME)
            self._fill_time = longer if changing and self._may_fill_later() else self._least_fill_time
            self._send_acks(patient=bool(self.copying) and not changing and not self._ordered)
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
        if (
            patient
            and 0 < len(tags) - contiguous < self.consumer.prefetch // 2
            and now < self._gaps_since + _GAP_TIME
        ):
            tags, self._released = tags[:contiguous], tags[contiguous:]
            self._schedule(FILL_TIME)
            if not tags:
                return
        else:
            self._gaps_since = math.inf
        self.consumer.ack(tags, contiguous)
