"""A source: partitions of records, which every group reads."""

import heapq
import zlib
from collections.abc import Callable, Iterable, Iterator

from tidegate.broker import Replay
from tidegate_memory.message import Record


class Partition:
    def __init__(self) -> None:
        self.start = 0
        """The offset of `records[0]`."""
        self.records: list[Record] = []

    @property
    def end(self) -> int:
        return self.start + len(self.records)

    def offset_at(self, time: float) -> int:
        """The first offset dated `time` or later. Producers set the dates, so they need not be sorted."""
        return next((record.offset for record in self.records if record.timestamp >= time), self.end)


class Log:
    def __init__(self, name: str, partitions: int) -> None:
        self.name = name
        self.partitions = [Partition() for _ in range(partitions)]
        self.watchers: list[Callable[[], None]] = []
        """Called after each change."""
        self._serial = 0

    def append(
        self,
        body: bytes | None,
        key: bytes | None,
        headers: Iterable[tuple[str, bytes | None]],
        timestamp: float,
    ) -> None:
        # Not `hash`, which differs from one process to the next.
        index = (self._serial if key is None else zlib.crc32(key)) % len(self.partitions)
        partition = self.partitions[index]
        partition.records.append(
            Record(self._serial, self.name, index, partition.end, timestamp, body, key, tuple(headers))
        )
        self._serial += 1
        for watcher in self.watchers:
            watcher()

    def truncate(self) -> None:
        for partition in self.partitions:
            partition.start = partition.end
            partition.records = []
        for watcher in self.watchers:
            watcher()

    def __iter__(self) -> Iterator[Record]:
        return heapq.merge(*(partition.records for partition in self.partitions))

    def ranges(self, replay: Replay) -> list[range]:
        """The offsets that a replay begun now would read, for each partition."""
        ranges = []
        for index, partition in enumerate(self.partitions):
            start = partition.start if replay.since is None else partition.offset_at(replay.since)
            stop = partition.end if replay.until is None else partition.offset_at(replay.until)
            if replay.offsets:
                wanted = replay.offsets.get(index, range(0))
                start, stop = max(start, wanted.start), min(stop, wanted.stop)
            ranges.append(range(start, max(start, stop)))
        return ranges
