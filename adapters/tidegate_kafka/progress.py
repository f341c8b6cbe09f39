"""Which offsets of one partition are finished. No I/O."""

import itertools
from collections.abc import Sequence

from pyroaring import BitMap64

from tidegate.history import SUSPECTED, History
from tidegate_kafka.message import Copy, KafkaMessage
from tidegate_kafka.protocol import Partition
from tidegate_kafka.records import Record
from tidegate_kafka.state import State

# More than a worker runs at once, with room for what it started since its last commit.
SUSPECTS = 2000


class _Ignored(list[int]):
    def append(self, offset: int) -> None:
        pass


class Progress:
    """One partition, for one epoch. A late result reaches only its own epoch's, which is never stored again.

    Offsets that hold no record for us (compacted, aborted, markers) never become unfinished.
    """

    def __init__(self, partition: Partition, state: State, end: int, *, copies: bool) -> None:
        self.partition = partition
        self.topic_id = state.topic_id
        self.position = state.offset
        """The next offset to deliver. It is below the frontier while an earlier owner's work is re-read."""
        self.settled: list[int] = []
        """Finished offsets, until `fold` takes them all out of the bitmap at once."""
        self.aside = BitMap64()
        self.histories = state.histories
        self.in_use = True
        self.changed = True
        self.after_death = state.in_use
        self.frontier = state.frontier
        self._unfinished = state.unfinished
        self._copies = copies
        self._suspects = BitMap64()
        if state.in_use:
            existing = (offset for offset in state.front if offset < end)
            self._suspects = self._first(self._unfinished, end) | BitMap64(existing)

    def pending(self, records: list[Record]) -> list[Record]:
        """Leave out what an earlier owner finished."""
        if not records or records[0].offset >= self.frontier:
            return records
        return [each for each in records if each.offset >= self.frontier or each.offset in self._unfinished]

    def any_pending(self, start: int, stop: int) -> bool:
        return stop > self.frontier or self._unfinished.range_cardinality(start, stop) > 0

    def next_pending(self, offset: int) -> int:
        """The first offset from this one on that may need delivering."""
        if offset >= self.frontier:
            return offset
        return next(self._unfinished.iter_equal_or_larger(offset), self.frontier)

    def advance(self, records: Sequence[Record], stop: int) -> int:
        """Note that these are all the pending records from `position` up to `stop`, and are delivered.

        Returns how many records that an earlier owner left unfinished are no longer there.
        """
        if stop <= self.position:
            return 0
        missing = 0
        if self.position < self.frontier:
            missing = self._unfinished.range_cardinality(self.position, stop)
            missing -= sum(record.offset < self.frontier for record in records)
            self._unfinished.remove_range(self.position, stop)
        if records and records[-1].offset - records[0].offset == len(records) - 1:
            self._unfinished.add_range(records[0].offset, records[-1].offset + 1)
        elif records:
            self._unfinished.update([record.offset for record in records])
        self.position = stop
        self.frontier = max(self.frontier, stop)
        self.changed = True
        return missing

    def messages(self, records: Sequence[Record]) -> list[KafkaMessage]:
        if self._copies:
            messages: list[KafkaMessage] = [Copy(record, self.partition) for record in records]
            for message in messages:
                message._progress = self
        else:
            messages = [KafkaMessage(record, self) for record in records]
        if self._suspects or (self.histories and records and records[0].offset < self.frontier):
            for message in messages:
                if message._at in self.histories:
                    message.history = self.histories[message._at]
                elif message.history is None and message._at in self._suspects:
                    message.history = SUSPECTED
        return messages

    def remember(self, offset: int, history: History) -> None:
        self.histories.add(offset, history)
        self.changed = True

    def hand_over(self, *, used: bool) -> None:
        """Nothing runs any more. What is settled after this is ignored.

        An owner that delivered nothing passes on the news of a death.
        """
        self.fold()
        self.settled = _Ignored()
        self.in_use = self.after_death and not used
        self.changed = True

    def fold(self) -> None:
        if not self.settled:
            return
        finished = BitMap64(self.settled)
        self.settled.clear()
        self._unfinished -= finished
        self._suspects -= finished
        self.changed = True

    def waiting(self, end: int) -> int:
        """How many offsets below `end` are yet to be delivered."""
        again = self._unfinished.range_cardinality(self.position, max(self.position, min(end, self.frontier)))
        return again + max(end - self.frontier, 0)

    def state(self) -> State:
        self.fold()
        front = BitMap64()
        if self.aside and self.in_use:
            front = self._first(self._unfinished - self.aside, self.frontier + SUSPECTS)
        self.histories.keep_only(self._unfinished)
        state = State(self.topic_id, self.frontier, self._unfinished, self.histories, self.in_use, front)
        self._suspects.remove_range(0, state.offset)
        return state

    def _first(self, offsets: BitMap64, end: int) -> BitMap64:
        """The first `SUSPECTS` of these, and then of the unread offsets below `end`."""
        first = BitMap64(itertools.islice(offsets, SUSPECTS))
        first.add_range(self.frontier, max(min(self.frontier + SUSPECTS - len(first), end), self.frontier))
        return first
