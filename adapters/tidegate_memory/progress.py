"""What a group, or one of its replays, stores about a source."""

import itertools

from tidegate.broker import Parked, Replay
from tidegate.history import History
from tidegate.reasons import Reason
from tidegate_memory.cursor import Cursor
from tidegate_memory.log import Log
from tidegate_memory.message import MemoryMessage, Record


class Progress:
    def __init__(self, log: Log, replay: Replay | None = None, live: Progress | None = None) -> None:
        self.log = log
        if replay is None:
            self.cursors = [Cursor(partition) for partition in log.partitions]
        else:
            self.cursors = list(map(Cursor, log.partitions, log.ranges(replay), strict=True))
        self.live = live or self
        """The group's own progress, which also takes what its replays park."""
        self.parked: dict[str, tuple[float, Record, History]] = {}
        self._ids = itertools.count(1)

    def cursor(self, record: Record) -> Cursor:
        # A replay of another queue can park a record from a partition that this source does not have.
        return self.cursors[record.partition % len(self.cursors)]

    def park(self, record: Record, history: History, wall: float) -> None:
        if history.reason == Reason.COSTLY:
            self.cursor(record).costly.append(MemoryMessage(record, history))
            self._announce()
        else:
            self.parked[str(next(self._ids))] = wall, record, history

    def look(self, id: str) -> Parked:
        wall, record, history = self.parked[id]
        return Parked(id, wall, MemoryMessage(record, history))

    def redrive(self, id: str, wall: float) -> None:
        if found := self.parked.pop(id, None):
            _, record, _ = found
            self.cursor(record).delay(MemoryMessage(record), wall)
            self._announce()

    def _announce(self) -> None:
        for watcher in self.log.watchers:
            watcher()
