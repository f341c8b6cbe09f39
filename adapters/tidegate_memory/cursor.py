"""How far one group, or one replay, has got in one partition."""

import heapq
import itertools
import math
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from operator import attrgetter

from tidegate_memory.log import Partition
from tidegate_memory.message import MemoryMessage


class Cursor:
    """Keeps what waits for an owner. The `read` methods let go of each message as they yield it."""

    def __init__(self, partition: Partition, offsets: range = range(sys.maxsize)) -> None:
        self._partition = partition
        self._next = max(offsets.start, partition.start)
        self._stop = offsets.stop
        self._returned: deque[MemoryMessage] = deque()
        self._delayed: list[tuple[float, int, MemoryMessage]] = []
        self.costly: deque[MemoryMessage] = deque()
        self._order = itertools.count()

    @property
    def waiting(self) -> int:
        """Costly messages do not count: they wait for a request, not for room."""
        partition = self._partition
        unread = min(self._stop, partition.end) - max(self._next, partition.start)
        return max(unread, 0) + len(self._returned) + len(self._delayed)

    @property
    def next_due(self) -> float:
        return self._delayed[0][0] if self._delayed else math.inf

    def delay(self, copy: MemoryMessage, due: float) -> None:
        heapq.heappush(self._delayed, (due, next(self._order), copy))

    def give_back(self, messages: Iterable[MemoryMessage]) -> None:
        self._returned = deque(sorted([*messages, *self._returned], key=attrgetter("order")))

    def skip_vanished(self) -> int:
        """Move past unread records that were truncated, and count them."""
        count = max(min(self._partition.start, self._stop) - self._next, 0)
        self._next += count
        return count

    def read(self) -> Iterator[MemoryMessage]:
        while self._returned:
            yield self._returned.popleft()
        records, start, order = self._partition.records, self._partition.start, self._order
        for offset in range(self._next, min(self._stop, self._partition.end)):
            self._next = offset + 1
            yield MemoryMessage(records[offset - start], None, next(order))

    def read_due(self, wall: float) -> Iterator[MemoryMessage]:
        while self.next_due <= wall:
            yield self._numbered(heapq.heappop(self._delayed)[2])

    def read_costly(self) -> Iterator[MemoryMessage]:
        while self.costly:
            yield self._numbered(self.costly.popleft())

    def _numbered(self, copy: MemoryMessage) -> MemoryMessage:
        copy.order = next(self._order)
        return copy
