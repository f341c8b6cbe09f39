"""Messages set aside: their offsets are kept, and their records read again when they are recalled."""

import asyncio
import itertools
import math
import operator
from collections import OrderedDict
from collections.abc import Sequence

from pyroaring import BitMap64

from tidegate.message import size_of
from tidegate_kafka.cluster import Cluster
from tidegate_kafka.intake import Intake
from tidegate_kafka.message import KafkaMessage
from tidegate_kafka.progress import Progress
from tidegate_kafka.records import RESPONSE_BYTES, Record, UnreadableError, batches, read
from tidegate_kafka.tasks import Tasks, wait

# A small lane takes about 800 bytes, so about 80 MB in all.
MAX_LANES = 100_000
# Set-aside records that a fetch brought along are kept for the next recalls, up to this many bytes.
_SPARE_BYTES = 8 << 20
_SPARE_OVERHEAD = 400
_SMALLEST_FETCH = 16 << 10
# A recall takes at least this many from a partition before it turns to the next.
_LEAST_SHARE = 16
_FETCHES_AT_ONCE = 4

_progress_of = operator.attrgetter("_progress")

Plan = dict[Progress, dict[int, bytes]]
"""For each partition, the offsets to read, with their lanes."""


class Lanes:
    """Nothing is stored: to the next owner, a set-aside offset is just an unfinished one.

    Within a partition a lane is in the order of the log, wherever its messages came from.
    """

    def __init__(self, cluster: Cluster, intake: Intake) -> None:
        self.counts: dict[bytes, int] = {}
        self._cluster = cluster
        self._intake = intake
        self._offsets: dict[bytes, dict[Progress, BitMap64]] = {}
        self._requests: dict[bytes, int] = {}
        self._spare: OrderedDict[tuple[Progress, int], tuple[Record, int]] = OrderedDict()
        self._spare_bytes = 0
        self._partitions: set[Progress] = set()
        self._wake = asyncio.Event()
        self._tasks = Tasks()
        self._tasks.repeat(self._sweep)

    def add(self, lane: bytes, messages: Sequence[KafkaMessage]) -> bool:
        if not messages:
            return True
        if lane not in self.counts:
            if len(self.counts) >= MAX_LANES:
                return False
            self.counts[lane], self._offsets[lane] = 0, {}
        parts = self._offsets[lane]
        for progress, run in itertools.groupby(messages, _progress_of):
            offsets = BitMap64([message._at for message in run])
            progress.aside |= offsets
            self._partitions.add(progress)
            if (part := parts.get(progress)) is None:
                parts[progress] = offsets
                self.counts[lane] += len(offsets)
            else:
                self.counts[lane] += offsets.difference_cardinality(part)
                part |= offsets
        if lane in self._requests:
            self._wake.set()
        return True

    def recall(self, lane: bytes, count: int) -> None:
        if count > 0 and lane in self.counts:
            self._requests[lane] = count
            self._wake.set()
        else:
            self._requests.pop(lane, None)

    def stop(self) -> None:
        """Deliver nothing more."""
        self._tasks.cancel()
        self._spare.clear()

    async def _sweep(self) -> None:
        """Serve every request that stands now, in one pass over each partition."""
        while not self._requests:
            await wait(self._wake)
        turns = asyncio.Semaphore(_FETCHES_AT_ONCE)
        passes = [self._read(progress, wanted, turns) for progress, wanted in self._plan().items()]
        outcomes = await asyncio.gather(*passes, return_exceptions=True)
        failures = [outcome for outcome in outcomes if outcome is not None]
        unreadable = [failure for failure in failures if isinstance(failure, UnreadableError)]
        self._intake.lane_fault(str(unreadable[0]) if unreadable else None)
        if unreadable:
            await asyncio.sleep(1)
        elif failures:
            raise failures[0]

    def _plan(self) -> Plan:
        plan: Plan = {}
        for lane, count in self._requests.items():
            parts = self._offsets[lane]
            share = max(math.ceil(count / len(parts)), _LEAST_SHARE)
            for progress in list(itertools.islice(parts, count)):
                # To the back, so that partitions take turns.
                part = parts[progress] = parts.pop(progress)
                offsets = dict.fromkeys(itertools.islice(part, min(share, count)), lane)
                plan.setdefault(progress, {}).update(offsets)
                count -= len(offsets)
                if not count:
                    break
        return plan

    async def _read(self, progress: Progress, wanted: dict[int, bytes], turns: asyncio.Semaphore) -> None:
        left = BitMap64(wanted)
        while left:
            found: dict[int, Record | None] = {}
            for offset in left:
                if (spare := self._spare.pop((progress, offset), None)) is None:
                    break
                found[offset] = spare[0]
                self._spare_bytes -= spare[1]
            if found:
                self._deliver(progress, found, wanted)
                left.remove_range(0, max(found) + 1)
            else:
                async with turns:
                    await self._fetch(progress, left, wanted)

    async def _fetch(self, progress: Progress, left: BitMap64, wanted: dict[int, bytes]) -> None:
        """Deliver and take out of `left` what one fetch covers."""
        room = _SPARE_BYTES // 2 // max(len(self._partitions), 1)
        size = min(max(room // 2, _SMALLEST_FETCH), RESPONSE_BYTES)
        chunk = await read(self._cluster, progress.partition, left.min(), size)
        if chunk.stop <= left.min():
            # A new leader may not show all of its log yet.
            await asyncio.sleep(0.1)
            return

        def needed(start: int, stop: int) -> bool:
            return bool(left.range_cardinality(start, stop) or progress.aside.range_cardinality(start, stop))

        # A lane that has lost one record may have lost millions, which must not take a fetch for every few.
        thinned: set[bytes] = set()
        gone, position = BitMap64(), left.min()
        for records, stop in itertools.chain([([], chunk.start)], batches(progress.partition, chunk, needed)):
            found: dict[int, Record | None] = dict.fromkeys(itertools.takewhile(stop.__gt__, left))
            for record in records:
                offset = record.offset
                if offset in found:
                    found[offset] = record
                elif room > 0 and offset in progress.aside:
                    room -= self._keep(progress, record)
            if None in found.values():
                thinned.update(wanted[offset] for offset, record in found.items() if record is None)
            if thinned and progress.aside.range_cardinality(position, stop):
                absent = BitMap64(range(position, stop)) - BitMap64([record.offset for record in records])
                gone |= progress.aside & absent
            position = stop
            left.remove_range(0, stop)
            self._deliver(progress, found, wanted)
            if not left and room <= 0:
                break
        for lane in thinned:
            if lane in self._requests and (lost := gone & self._offsets[lane].get(progress, BitMap64())):
                self._take(lane, progress, [], lost)

    def _keep(self, progress: Progress, record: Record) -> int:
        key = progress, record.offset
        if key in self._spare:
            return 0
        headers = record.headers
        size = size_of(record.value, record.key, headers) + _SPARE_OVERHEAD * (2 + len(headers)) // 2
        self._spare[key] = record, size
        self._spare_bytes += size
        while self._spare_bytes > _SPARE_BYTES:
            self._spare_bytes -= self._spare.popitem(last=False)[1][1]
        return size

    def _deliver(self, progress: Progress, found: dict[int, Record | None], wanted: dict[int, bytes]) -> None:
        """`None` stands for a record that is gone from the log."""
        lanes: dict[bytes, list[int]] = {}
        for offset in found:
            lanes.setdefault(wanted[offset], []).append(offset)
        for lane, offsets in lanes.items():
            # Since the plan was made, the request may have shrunk, or messages gone back to the front.
            part = self._offsets.get(lane, {}).get(progress, BitMap64())
            front = list(itertools.islice(part, min(len(offsets), self._requests.get(lane, 0))))
            if not front or front != offsets[: len(front)]:
                continue
            records = [record for offset in front if (record := found[offset]) is not None]
            self._take(lane, progress, records, BitMap64([each for each in front if found[each] is None]))

    def _take(self, lane: bytes, progress: Progress, records: list[Record], gone: BitMap64) -> None:
        """Out of the lane: records to deliver, and offsets that are gone from the log."""
        taken = gone | BitMap64([record.offset for record in records])
        parts = self._offsets[lane]
        parts[progress] -= taken
        if not parts[progress]:
            del parts[progress]
        progress.aside -= taken
        if not progress.aside:
            self._partitions.discard(progress)
        self.counts[lane] -= len(taken)
        self._requests[lane] -= len(records)
        if not self._requests[lane]:
            del self._requests[lane]
        if gone:
            progress.settled += gone
            self._intake.vanished(len(gone))
        try:
            if records or not self.counts[lane]:
                self._intake.recalled(progress.messages(records), lane)
        finally:
            if not self.counts[lane]:
                del self.counts[lane], self._offsets[lane]
                self._requests.pop(lane, None)
