"""A feed's consumer as the broker sees it: how full its window is, and whether its acks are safe."""

import asyncio
import bisect
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from tidegate_rabbitmq.channel import Channel, ignore

MAX_PREFETCH = 0xFFFF
FILL_TIME = 0.02
"""How long a window takes to fill from a backlog, while acks are withheld."""
# Past 32 unapplied commands, a channel keeps a quorum queue's acks to itself, and drops them if it closes.
# The other half is margin for commands that the channel sends of its own accord.
_SAFE_COMMANDS = 16
# How long each step of a stop waits for a slow queue. It leaves time to record what is held.
_STALL_TIME = 2.5


class Consumer:
    """The present one of a succession, since a consumer's prefetch is fixed.

    An ack has no reply. But a quorum queue answers a consume or a cancel only after applying what came
    before it, and by its next reply the channel has passed on any acks that it had kept back.
    """

    def __init__(self, channel: Channel, queue: str, unacked: Collection[int], *, quorum: bool) -> None:
        self.prefetch = 0
        """0 without a consumer."""
        self.tag = ""
        """Empty until the queue has taken a first one."""
        self.arguments: Callable[[], dict[str, Any]] = dict
        self._channel, self._queue, self._unacked, self._quorum = channel, queue, unacked, quorum
        self._used = self._last_tag = 0
        self._starts: list[int] = []
        """The last delivery tag before each consumer."""
        self._filled = asyncio.Event()
        self._ages: deque[tuple[int, float]] = deque()
        self._commands = 0
        """What the acks since the last consume or cancel make for the queue."""

    @property
    def full(self) -> bool:
        return self._used >= self.prefetch

    @property
    def acks_in_doubt(self) -> bool:
        return self._quorum and self._commands > _SAFE_COMMANDS

    @property
    def open_by_acks(self) -> bool:
        """Whether a quorum queue would find the window full, had it lost this consumer's acks."""
        return self._quorum and not self.full and self._last_tag - self._starts[-1] >= self.prefetch

    def count(self) -> int:
        """As a quorum queue counts them: the present one, and cancelled ones that still hold messages."""
        holding = {bisect.bisect_left(self._starts, tag) for tag in self._unacked}
        return len(holding | {len(self._starts)} if self.prefetch else holding)

    def oldest(self, now: float) -> float:
        """Seconds for which the oldest message has been held, to the precision of these calls."""
        ages = self._ages
        if not ages or ages[-1][0] != self._last_tag:
            ages.append((self._last_tag, now))
        first = next(iter(self._unacked), self._last_tag)
        while ages[0][0] < first:
            ages.popleft()
        return now - ages[0][1] if self._unacked else 0

    def arrived(self, count: int, last_tag: int) -> None:
        self._used += count
        self._last_tag = last_tag
        if self._used >= self.prefetch:
            self._filled.set()

    def ack(self, tags: list[int], contiguous: int) -> None:
        """Of these sorted tags, the `contiguous` first have nothing unacked before them."""
        self._used -= len(tags) - bisect.bisect(tags, self._starts[-1])
        self._channel.ack(tags[contiguous - 1] if contiguous else 0, tags[contiguous:])
        # An ack of many makes a command for each consumer that they came through.
        self._commands += len(tags) - contiguous + (len(self._starts) if contiguous else 0)

    async def open(self, prefetch: int) -> None:
        self._used, self.prefetch = 0, prefetch
        del self._starts[: max(bisect.bisect_left(self._starts, next(iter(self._unacked), math.inf)) - 1, 0)]
        self._starts.append(self._last_tag)
        earlier = self._commands
        self.tag = await self._channel.consume(self._queue, prefetch, arguments=self.arguments())
        self._commands -= earlier

    async def cancel(self) -> None:
        earlier = self._commands
        await self._channel.call(self._channel.pika.basic_cancel, self.tag)
        self._commands -= earlier
        self.prefetch = 0

    async def fill(self, timeout: float | None) -> None:
        self._filled.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0 if self.full else timeout):
                await self._filled.wait()

    async def stop(self, *, ordered: bool) -> None:
        """Cancel it, unless that could reorder an `ordered` queue."""
        if ordered and not self.full:
            # The wait starts once the broker has the last acks, however far away it is.
            await self._channel.call(self._channel.pika.basic_qos)
        await self.fill(FILL_TIME * 2)
        await self._runs_dry()
        if self.full or not ordered:
            await self.cancel()

    async def flush(self) -> None:
        """Have the channel pass on its acks. It is fit only to be closed afterwards."""
        channel = self._channel
        if self.prefetch and await self._runs_dry():
            # To cancel this consumer, or to share with a second, could reorder what arrives just then. So
            # the one that is opened for its reply outranks it, and never fills.
            channel.receive(ignore)
            await channel.consume(self._queue, MAX_PREFETCH, arguments={"x-priority": 1})
        elif self.prefetch and self.full:
            await self.cancel()
        await channel.call(channel.pika.basic_qos)

    async def _runs_dry(self) -> bool:
        """With acks in doubt, wait until the window fills or the queue says that it is empty.

        A window stays open also while a slow queue has yet to apply the acks that opened it.
        """
        channel, deadline = self._channel, time.monotonic() + _STALL_TIME
        while self.acks_in_doubt and not self.full and time.monotonic() < deadline:
            reply = await channel.call(channel.pika.queue_declare, queue=self._queue, passive=True)
            # A queue that is too slow to count leaves out this consumer too.
            if reply.consumer_count and not reply.message_count:
                return True
            await self.fill(FILL_TIME)
        return False
