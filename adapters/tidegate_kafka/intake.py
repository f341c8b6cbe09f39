"""Delivering what an assignment's readers have fetched, as fast as the sink has room."""

import asyncio
from collections.abc import Callable

from tidegate.broker import Sink
from tidegate.message import Message
from tidegate.reasons import Reason
from tidegate_kafka.cluster import EARLIEST, LATEST
from tidegate_kafka.member import Member
from tidegate_kafka.message import KafkaMessage
from tidegate_kafka.protocol import READ_UNCOMMITTED, KafkaError
from tidegate_kafka.reader import Reader
from tidegate_kafka.records import RESPONSE_BYTES
from tidegate_kafka.tasks import Tasks, log

# About 2 ms of work, after which the loop gets a turn.
_DELIVERY = 2048
_ALL_SOURCES_BYTES = 16 << 20
_LEAST_BYTES = 128 << 10


class Intake:
    def __init__(self, member: Member, sink: Sink, restart: Callable[[], None]) -> None:
        self.readers: list[Reader] = []
        self.buffered = 0
        self.budget = RESPONSE_BYTES
        self.reading = False
        self.held = 0
        self.starved = False
        """Whether only the read-ahead holds deliveries back, so that the sink will not call `refill`."""
        self._read_ahead = 0
        self.wake = member.fetcher.wake
        self._member = member
        self._sink = sink
        self._restart = restart
        self._ready: dict[Reader, None] = {}
        self._lane_fault: str | None = None
        self._reported: str | None = None
        self._scheduled = False
        self._tasks = Tasks()

    def fetch_size(self, partitions: int) -> int:
        """Set the budget by how many sources there are now, and return one partition's part of it."""
        share = _ALL_SOURCES_BYTES // max(len(self._member.group.seats), 1)
        self.budget = min(max(share, _LEAST_BYTES), RESPONSE_BYTES)
        return max(self.budget // partitions, _LEAST_BYTES)

    def start(self, readers: list[Reader]) -> None:
        self.readers = readers
        self._member.fetcher.add(list(readers))
        self.report()

    def stop(self) -> None:
        self.reading = False
        self._tasks.cancel()
        self._member.fetcher.remove(list(self.readers))
        for reader in self.readers:
            reader.close()
        self.readers = []
        self._ready.clear()
        self.lane_fault(None)

    def resize(self, read_ahead: int) -> None:
        self._read_ahead = read_ahead
        self.reading = read_ahead > 0 and bool(self.readers)
        self.wake()
        self.schedule()

    def ready(self, reader: Reader) -> None:
        self._ready[reader] = None
        self.schedule()

    def schedule(self) -> None:
        self.starved = False
        if self._ready and not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._deliver)

    def recalled(self, messages: list[KafkaMessage], lane: bytes) -> None:
        for message in messages:
            message._weight = 0
        self._sink.deliver(list(messages), lane)

    def vanished(self, count: int) -> None:
        if count:
            self._sink.vanished(count)

    def lane_fault(self, fault: str | None) -> None:
        self._lane_fault = fault
        self.report()

    def report(self) -> None:
        fault = next((reader.fault for reader in self.readers if reader.fault), self._lane_fault)
        fault = fault or self._member.fetcher.fault(reader.partition for reader in self.readers)
        if fault != self._reported:
            self._reported = fault
            self._sink.trouble(Reason.UNREADABLE, fault)

    def out_of_range(self, reader: Reader) -> None:
        if reader.empty:
            self._tasks.start(self._relocate(reader))

    async def _relocate(self, reader: Reader) -> None:
        cluster, partition, offset = self._member.cluster, reader.partition, reader.next
        try:
            await cluster.refresh([partition.topic])
            if cluster.topic_id(partition.topic) != reader.progress.topic_id:
                return
            start = (await cluster.offsets([partition], EARLIEST))[partition]
            end = (await cluster.offsets([partition], LATEST, READ_UNCOMMITTED))[partition]
        except KafkaError as error:
            log.debug("Trying again: %s", error)
            return
        if reader.next == offset < start and reader.empty:
            reader.skip_to(start)
        elif offset > end:
            self._restart()

    def _deliver(self) -> None:
        """Partitions take turns by whole batches, so that only one batch is open at a time."""
        self._scheduled = False
        if not self.reading:
            return
        room, size, allowed = self._sink.room(), self._sink.room_bytes(), self._read_ahead - self.held
        self.starved = allowed <= 0 < room
        count = min(room, allowed, _DELIVERY)
        ready = self._ready
        messages: list[Message] = []
        while ready and count > 0 and size > 0:
            reader = next(iter(ready))
            taken, taken_size = reader.take(count, size)
            messages += taken
            count -= len(taken)
            size -= taken_size
            if not taken:
                del ready[reader]
            elif not reader.mid_batch:
                ready[reader] = ready.pop(reader)
        if messages:
            self.schedule()
            self.held += len(messages)
            self._sink.deliver(messages)
