"""Reading one partition: what is fetched and not yet delivered."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from typing import Protocol

from tidegate_kafka import protocol
from tidegate_kafka.message import KafkaMessage
from tidegate_kafka.progress import Progress
from tidegate_kafka.protocol import KafkaError
from tidegate_kafka.records import Chunk, Record, UnreadableError, batches
from tidegate_kafka.tasks import BACK_OFF

NO_STOP = 1 << 62

# An unreadable batch stays so, but retention may remove it.
_UNREADABLE_RETRY = 30.0
_REFUSED_RETRY = 1.0
# Copies that fall due within this long of each other are delivered together.
_TIMER_GRAIN = 0.005
# Keep fetched copies for a wait this short, rather than fetch them again. It covers the 1 s tier.
_KEEP_FOR = 1.5
# A partition's part of a fetch costs as much as two records of 100 KB, and ends in a cut batch that is
# fetched again. So it grows to hold this many, which is still a short turn for the others to wait.
_LEAST_RECORDS = 10


class Intake(Protocol):
    """What a reader needs of its assignment."""

    buffered: int
    """Bytes fetched from the source and not yet decoded."""
    budget: int
    reading: bool

    def ready(self, reader: Reader) -> None: ...

    def wake(self) -> None: ...

    def out_of_range(self, reader: Reader) -> None: ...

    def vanished(self, count: int) -> None: ...

    def report(self) -> None: ...


class Reader:
    """Batches stay as they came, compressed, until their turn."""

    def __init__(self, intake: Intake, progress: Progress, end: int, size: int, stop: int = NO_STOP) -> None:
        self.progress = progress
        self.partition = progress.partition
        self.next = progress.position
        self.end = end
        self.size = self._share = size
        self.stop = stop
        """Where a replay ends."""
        self.fault: str | None = None
        self.full: str | None = None
        """Why its state can take no more, which stops it from reading further."""
        self._intake = intake
        self._chunks: deque[Chunk] = deque()
        self._batches: Iterator[tuple[list[Record], int]] | None = None
        self._records: list[Record] = []
        self._records_stop = 0
        self._rest: asyncio.TimerHandle | None = None

    @property
    def empty(self) -> bool:
        return not self._chunks

    @property
    def mid_batch(self) -> bool:
        return bool(self._records)

    def wants(self) -> bool:
        intake = self._intake
        if not intake.reading or self._rest or self.next >= self.stop:
            return False
        if self.full and self.next >= self.progress.frontier:
            return False
        # A quiet partition gets its turn even while a busy one fills the buffer.
        return intake.buffered < (
            intake.budget if self._chunks or self.next < self.end else 3 * intake.budget
        )

    def received(self, chunk: Chunk) -> None:
        self.end = max(chunk.end, chunk.stop)
        if chunk.stop > chunk.start and self._intake.reading and not self._rest:
            self.next = self.progress.next_pending(chunk.stop)
            self._chunks.append(chunk)
            self._count(len(chunk.data))
            self._fit(len(chunk.data) // (chunk.stop - chunk.start))
            self._intake.ready(self)
        elif not chunk.data:
            self._set_fault(None)

    def refused(self, code: int) -> None:
        error = KafkaError(code, f"Cannot read {self.partition}")
        if code == protocol.OUT_OF_RANGE:
            self._intake.out_of_range(self)
        elif not error.passing:
            self._set_fault(str(error))
        self._pause(BACK_OFF if error.passing else _REFUSED_RETRY)

    def skip_to(self, start: int) -> None:
        """The log now starts there. Call it only when nothing is buffered."""
        self._set_fault(None)
        self._intake.vanished(self.progress.waiting(min(start, self.stop)))
        self.progress.advance([], min(start, self.stop))
        self.next = self.progress.next_pending(start)
        self._resume()

    def take(self, count: int, size: int) -> tuple[list[KafkaMessage], int]:
        """Up to `count` messages of one batch, stopping at `size` bytes; and their bytes."""
        if not self._records and not self._decode():
            return [], 0
        records = self._records[: self._allowed(count)]
        messages = self.progress.messages(records)
        taken = sum([message.size for message in messages])
        while taken > size and taken - (last := messages[-1].size) >= size:
            taken -= last
            del messages[-1], records[-1]
        del self._records[: len(records)]
        if records:
            self._advance(records, records[-1].offset + 1 if self._records else self._records_stop)
        return messages, taken

    def close(self) -> None:
        self._drop()
        if self._rest:
            self._rest.cancel()

    def _allowed(self, count: int) -> int:
        return count

    def _count(self, size: int) -> None:
        self._intake.buffered += size

    def _fit(self, record_bytes: int) -> None:
        self.size = max(self._share, min(_LEAST_RECORDS * record_bytes, self._intake.budget))

    def _advance(self, records: list[Record], stop: int) -> None:
        if missing := self.progress.advance(records, stop):
            self._intake.vanished(missing)

    def _decode(self) -> bool:
        """Open the next batch that has something to deliver."""
        while self._chunks:
            if self._batches is None:
                self._batches = batches(self.partition, self._chunks[0], self.progress.any_pending)
            try:
                records, stop = next(self._batches)
            except StopIteration:
                self._batches = None
                self._count(-len(self._chunks.popleft().data))
                self._set_fault(None)
                self._intake.wake()
                continue
            except UnreadableError as error:
                self._drop()
                self._intake.wake()
                if error.first < self.stop:
                    self._set_fault(str(error))
                self._pause(_UNREADABLE_RETRY)
                return False
            # In place, since the suspended generator would keep a list of its own alive.
            if stop > self.stop:
                records[:], stop = [record for record in records if record.offset < self.stop], self.stop
            records[:] = self.progress.pending(records)
            self._records, self._records_stop = records, stop
            if self._records:
                return True
            self._advance([], stop)
        return False

    def _drop(self) -> None:
        self._count(-sum(len(chunk.data) for chunk in self._chunks))
        self._chunks.clear()
        self._batches, self._records = None, []
        self.next = self.progress.next_pending(self.progress.position)

    def _pause(self, seconds: float) -> None:
        if self._rest:
            self._rest.cancel()
        self._rest = asyncio.get_running_loop().call_later(seconds, self._resume)

    def _resume(self) -> None:
        if self._rest:
            self._rest.cancel()
        self._rest = None
        self._intake.ready(self)
        self._intake.wake()

    def _set_fault(self, fault: str | None) -> None:
        if fault != self.fault:
            self.fault = fault
            self._intake.report()


class _SideReader(Reader):
    """Holds one fetch at most, outside the source's budget, since its copies may have to wait."""

    def wants(self) -> bool:
        return self._intake.reading and not self._chunks and not self._rest

    def received(self, chunk: Chunk) -> None:
        # A reply may be older than our own latest copy, which must not drop out of the backlog.
        super().received(chunk._replace(end=max(chunk.end, self.end)))

    def _count(self, size: int) -> None:
        pass

    def _fit(self, record_bytes: int) -> None:
        pass


class DelayReader(_SideReader):
    """One tier. Its copies fall due in the order of their offsets."""

    def __init__(self, intake: Intake, progress: Progress, end: int, size: int, tier: int) -> None:
        super().__init__(intake, progress, end, size)
        self._tier = tier
        self._seen = end, time.monotonic()
        """Every copy below that offset existed at that time."""

    def _allowed(self, count: int) -> int:
        if not self._tier:
            return count
        for index, record in enumerate(self._records[:count]):
            if (wait := self._wait(record)) > 0:
                if index == 0:
                    if wait > _KEEP_FOR:
                        self._drop()
                    self._pause(wait + _TIMER_GRAIN)
                return index
        return count

    def _wait(self, record: Record) -> float:
        """By its timestamp, but never longer than the tier, whatever the clocks have done."""
        if record.offset >= self._seen[0]:
            self._seen = self.end, time.monotonic()
        return self._tier + min(record.timestamp / 1000 - time.time(), self._seen[1] - time.monotonic())


class CostlyReader(_SideReader):
    requested = 0

    def request(self, count: int) -> None:
        self.requested = count
        if count > 0 and not self._rest:
            self._resume()

    def wants(self) -> bool:
        return self.requested > 0 and super().wants()

    def take(self, count: int, size: int) -> tuple[list[KafkaMessage], int]:
        messages, taken = super().take(min(count, self.requested), size)
        self.requested -= len(messages)
        return messages, taken
