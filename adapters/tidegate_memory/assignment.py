"""One epoch of ownership: the messages that a worker holds or has set aside."""

import asyncio
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

from tidegate.clock import Clock
from tidegate.errors import BrokerError
from tidegate.history import SUSPECTED, History
from tidegate.message import Message
from tidegate_memory.cursor import Cursor
from tidegate_memory.message import MemoryMessage
from tidegate_memory.progress import Progress


class MemoryAssignment:
    """Lanes last for one epoch. The next owner gets their messages as plain deliveries, in first order."""

    def __init__(
        self, progress: Progress, cursors: list[Cursor], clock: Clock, wake: Callable[[], None]
    ) -> None:
        self.cursors = cursors
        self.lease = math.inf
        self._counts: dict[bytes, int] = {}
        self.lanes: Mapping[bytes, int] = self._counts
        self.held: dict[Message, MemoryMessage] = {}
        self.recalls: dict[bytes, int] = {}
        self.full = False
        """Set by the reader, to be woken when a message is let go."""
        self._progress = progress
        self._clock = clock
        self._wake = wake
        self._aside: dict[bytes, deque[MemoryMessage]] = {}
        self._costly_wanted = 0
        self._ended = False

    def settle(self, message: Message) -> None:
        if self.held.pop(message, None) is not None and self.full:
            self.full = False
            self._wake()

    async def remember(self, message: Message, history: History) -> None:
        self._own(message).stored = history
        await asyncio.sleep(0)

    async def delay(self, message: Message, history: History, tier: int) -> None:
        record = self._own(message).record
        self._progress.cursor(record).delay(MemoryMessage(record, history), self._clock.wall() + tier)
        self._wake()
        await asyncio.sleep(0)

    async def park(self, message: Message, history: History) -> None:
        self._progress.live.park(self._own(message).record, history, self._clock.wall())
        await asyncio.sleep(0)

    def return_costly(self, count: int) -> None:
        self._costly_wanted = count
        if count > 0:
            self._wake()

    def set_aside(self, lane: bytes, messages: Sequence[Message], ahead: Sequence[Message] = ()) -> bool:
        if self._ended:
            return False
        given = [self.held[message] for message in messages if message in self.held]
        if given:
            if (waiting := self._aside.get(lane)) is None:
                waiting = self._aside[lane] = deque(message.again() for message in given)
            else:
                waiting.extendleft(message.again() for message in reversed(given) if message.lane == lane)
                waiting.extend(message.again() for message in given if message.lane != lane)
            self._counts[lane] = len(waiting)
            for message in given:
                self.settle(message)
            if lane in self.recalls:
                self._wake()
        return True

    def recall(self, lane: bytes, count: int) -> None:
        if count > 0 and lane in self._counts:
            self.recalls[lane] = count
            self._wake()
        else:
            self.recalls.pop(lane, None)

    def take_recalled(self, lane: bytes) -> list[Message]:
        """Serve the request for a lane, as far as it has messages."""
        if lane not in self.recalls:
            return []
        waiting = self._aside[lane]
        taken: list[Message] = []
        for _ in range(min(self.recalls[lane], len(waiting))):
            message = waiting.popleft()
            message.lane = lane
            self.held[message] = message
            taken.append(message)
        self._counts[lane] = len(waiting)
        self.recalls[lane] -= len(taken)
        if not self.recalls[lane]:
            del self.recalls[lane]
        return taken

    def close_if_empty(self, lane: bytes) -> None:
        if self._counts.get(lane) == 0:
            del self._counts[lane], self._aside[lane]
            self.recalls.pop(lane, None)

    def take(self, count: int, size: int, turn: int) -> list[Message]:
        """Up to `count` messages, stopping at `size` bytes, in equal shares from wherever they wait.

        `turn` moves who goes first, so that little room starves no partition and no kind of copy.
        """
        wall = self._clock.wall()
        readers = [cursor.read() for cursor in self.cursors]
        readers += [cursor.read_due(wall) for cursor in self.cursors if cursor.next_due <= wall]
        if self._costly_wanted > 0:
            readers.append(self._read_costly())
        turns = deque(readers)
        turns.rotate(-turn % len(turns))
        held = self.held
        taken: list[Message] = []
        while turns and len(taken) < count:
            reader = turns.popleft()
            share = math.ceil((count - len(taken)) / (len(turns) + 1))
            full_share = len(taken) + share
            for message in itertools.islice(reader, share):
                held[message] = message
                taken.append(message)
                size -= message.size
                if size <= 0:
                    return taken
            if len(taken) == full_share:
                turns.append(reader)
        return taken

    def unsettled(self) -> Iterator[MemoryMessage]:
        return itertools.chain(self.held.values(), *self._aside.values())

    def end(self, *, crashed: bool) -> None:
        unsettled: dict[Cursor, list[MemoryMessage]] = {cursor: [] for cursor in self.cursors}
        if crashed:
            for message in self.held.values():
                message.stored = SUSPECTED if message.stored is None else message.stored
        for message in self.unsettled():
            unsettled[self._progress.cursor(message.record)].append(message.again())
        for cursor, messages in unsettled.items():
            cursor.give_back(messages)
        for collection in self.held, self._counts, self.recalls, self._aside:
            collection.clear()
        self.lease = -math.inf
        self._ended = True

    def _read_costly(self) -> Iterator[MemoryMessage]:
        for cursor in self.cursors:
            for message in cursor.read_costly():
                self._costly_wanted -= 1
                yield message
                if self._costly_wanted <= 0:
                    return

    def _own(self, message: Message) -> MemoryMessage:
        if self._ended:
            raise BrokerError(f"This worker no longer owns its share of {self._progress.log.name!r}")
        return cast(MemoryMessage, message)
