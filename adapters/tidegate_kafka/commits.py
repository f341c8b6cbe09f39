"""Storing and loading the progress of partitions: one request for all of a group's sources."""

import asyncio
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from aiokafka.protocol.commit import OffsetCommitRequest, OffsetFetchRequest

from tidegate.errors import BrokerError
from tidegate_kafka import protocol, state
from tidegate_kafka.cluster import Cluster
from tidegate_kafka.group import Group
from tidegate_kafka.producer import Producer
from tidegate_kafka.progress import Progress
from tidegate_kafka.protocol import KafkaError, Partition, by_topic
from tidegate_kafka.records import UnreadableError, batches, read
from tidegate_kafka.state import Pointer, State
from tidegate_kafka.tasks import BACK_OFF, Tasks, persist, wait

# Twice within the second that a settlement may take.
_INTERVAL = 0.4
# After a death, commit closely behind the work, so that a second death lands among the next suspects.
_WARY_INTERVAL = 0.01
_WARY_FOR = 10.0
# A broker takes 4,096 characters of metadata by default, and about 1 MB in one commit.
_INLINE_CHARACTERS = 4096
_PARTITIONS_A_REQUEST = 128
# Packing a large state takes milliseconds. Resting three times as long caps that at a quarter of a core.
_REST = 3
_REJOINING = {protocol.REBALANCING, protocol.ILLEGAL_GENERATION, protocol.UNKNOWN_MEMBER}


@dataclass(eq=False)
class Checkpoint:
    """What the broker has of one partition's progress."""

    progress: Progress
    snapshots: Partition
    term: int
    slot: int
    """The key of the committed snapshot, which the next one must not overwrite."""
    stored: Callable[["Checkpoint"], None]
    """Called after each attempt."""
    offset: int = -1
    size: int = 0
    error: BrokerError | None = None


Errors = dict[Checkpoint, BrokerError]


@dataclass
class Committed:
    offset: int
    state: State | None = None
    slot: int = 0


class Commits:
    def __init__(self, cluster: Cluster, producer: Producer, group: Group) -> None:
        self._cluster = cluster
        self._producer = producer
        self._group = group
        self._checkpoints: dict[Progress, Checkpoint] = {}
        self._waiters: list[asyncio.Future[Errors]] = []
        self._inline_limit = _INLINE_CHARACTERS
        self._wary_until = 0.0
        self._wake = asyncio.Event()
        self._tasks = Tasks()
        self._tasks.repeat(self._round)

    def add(self, checkpoint: Checkpoint) -> None:
        self._checkpoints[checkpoint.progress] = checkpoint
        if checkpoint.progress.after_death:
            self._wary_until = time.monotonic() + _WARY_FOR

    def remove(self, checkpoint: Checkpoint) -> None:
        self._checkpoints.pop(checkpoint.progress, None)

    async def close(self) -> None:
        await self._tasks.stop()
        self._checkpoints.clear()
        self._release(self._waiters)

    async def flush(self, progresses: Sequence[Progress]) -> None:
        """Return once these are stored as they stand now, or later."""

        async def attempt() -> None:
            errors: Errors = {}
            if all(progress in self._checkpoints for progress in progresses):
                waiter: asyncio.Future[Errors] = asyncio.get_running_loop().create_future()
                self._waiters.append(waiter)
                self._wake.set()
                errors = await waiter
            for progress in progresses:
                checkpoint = self._checkpoints.get(progress)
                if checkpoint is None or not self._owns(checkpoint):
                    raise BrokerError(f"This worker no longer owns {progress.partition}")
                if error := errors.get(checkpoint):
                    fault = self._cluster.fault
                    raise BrokerError(fault) if fault else error.with_traceback(None)

        await persist(attempt, self._cluster.options.request_timeout)

    async def load(self, partitions: Iterable[Partition], snapshots: Partition) -> dict[Partition, Committed]:
        """Those partitions that have a committed offset."""
        name = self._group.name
        reply = await self._cluster.ask_coordinator(
            name, "commit", OffsetFetchRequest(name, by_topic(partitions))
        )
        what = f"Cannot read the offsets of the group {name!r}"
        self._cluster.check_group(name, reply.error_code, what)
        found = {}
        for topic, answers in reply.topics:
            for number, offset, metadata, code in answers:
                self._cluster.check_group(name, code, what)
                if offset < 0:
                    continue
                committed = found[Partition(topic, number)] = Committed(offset)
                snapshot = state.parse(metadata)
                if isinstance(snapshot, Pointer):
                    committed.slot = snapshot.slot
                    snapshot = await self._follow(snapshot, snapshots)
                if snapshot is not None:
                    committed.state = state.unpack(snapshot, offset)
        return found

    async def _follow(self, pointer: Pointer, snapshots: Partition) -> bytes | None:
        try:
            chunk = await read(self._cluster, snapshots, pointer.offset, size=1)
            records = [record for records, _ in batches(snapshots, chunk) for record in records]
        except UnreadableError:
            return None
        except KafkaError as error:
            if error.code != protocol.OUT_OF_RANGE:
                raise
            return None
        snapshot = records[0].value if records else None
        return snapshot if snapshot and zlib.crc32(snapshot) == pointer.checksum else None

    def _owns(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.term == self._group.term and checkpoint.progress in self._checkpoints

    async def _round(self) -> None:
        await wait(self._wake, _WARY_INTERVAL if time.monotonic() < self._wary_until else _INTERVAL)
        waiters, self._waiters = self._waiters, []
        began = time.monotonic()
        due: dict[Checkpoint, bytes] = {}
        try:
            for progress, checkpoint in self._checkpoints.items():
                if (progress.changed or progress.settled or checkpoint.error) and self._owns(checkpoint):
                    checkpoint.error = BrokerError(f"The progress of {progress.partition} was not stored")
                    due[checkpoint] = state.pack(progress.state())
                    progress.changed = False
            offsets = {checkpoint: checkpoint.progress.offset for checkpoint in due}
            packing = time.monotonic() - began
            await self._store(due, offsets)
        finally:
            self._release(waiters)
        for checkpoint in due:
            if self._owns(checkpoint):
                checkpoint.stored(checkpoint)
        if any(checkpoint.error for checkpoint in due):
            await asyncio.sleep(BACK_OFF / 2)
        elif (rest := _REST * packing) > _WARY_INTERVAL:
            await asyncio.sleep(min(rest, _INTERVAL))

    async def _store(self, due: dict[Checkpoint, bytes], offsets: dict[Checkpoint, int]) -> None:
        metadata: dict[Checkpoint, str | Pointer] = {}
        writes = {}
        for checkpoint, snapshot in due.items():
            checkpoint.size = len(snapshot)
            if (
                len(snapshot) < self._inline_limit
                and len(text := state.inline(snapshot)) <= self._inline_limit
            ):
                metadata[checkpoint] = text
            else:
                topic, number = checkpoint.progress.partition
                key = f"{self._group.name}/{topic}/{number}/{1 - checkpoint.slot}".encode()
                writes[checkpoint] = self._producer.write(checkpoint.snapshots, key, snapshot, codec=None)
        outcomes = await asyncio.gather(*writes.values(), return_exceptions=True)
        for checkpoint, outcome in zip(writes, outcomes, strict=True):
            if isinstance(outcome, int):
                metadata[checkpoint] = Pointer(outcome, 1 - checkpoint.slot, zlib.crc32(due[checkpoint]))
            elif isinstance(outcome, BrokerError):
                checkpoint.error = outcome
        ready = list(metadata)
        for first in range(0, len(ready), _PARTITIONS_A_REQUEST):
            part = filter(self._owns, ready[first : first + _PARTITIONS_A_REQUEST])
            await self._commit(
                {checkpoint: (offsets[checkpoint], metadata[checkpoint]) for checkpoint in part}
            )

    async def _commit(self, values: dict[Checkpoint, tuple[int, str | Pointer]]) -> None:
        if not values:
            return
        group = self._group
        checkpoints = {checkpoint.progress.partition: checkpoint for checkpoint in values}
        rows = by_topic(
            (topic, (number, values[checkpoint][0], str(values[checkpoint][1])))
            for (topic, number), checkpoint in checkpoints.items()
        )
        try:
            request = OffsetCommitRequest(group.name, group.generation, group.member, -1, rows)
            reply = await self._cluster.ask_coordinator(group.name, "commit", request)
        except KafkaError as error:
            for checkpoint in values:
                checkpoint.error = error
            return
        for topic, answers in reply.topics:
            for number, code in answers:
                checkpoint = checkpoints[Partition(topic, number)]
                self._answer(checkpoint, code, *values[checkpoint])

    def _answer(self, checkpoint: Checkpoint, code: int, offset: int, metadata: str | Pointer) -> None:
        partition = checkpoint.progress.partition
        try:
            self._cluster.check_group(self._group.name, code, f"Cannot commit {partition}")
        except KafkaError as error:
            checkpoint.error = error
            error.passing |= code in _REJOINING
            if code == protocol.METADATA_TOO_LARGE and isinstance(metadata, str):
                self._inline_limit = min(self._inline_limit, len(metadata) // 2)
                error.passing = True
            elif code == protocol.UNKNOWN_TOPIC:
                error.passing = partition.topic in self._cluster.topics
                self._cluster.doubt()
        else:
            checkpoint.error, checkpoint.offset = None, offset
            if isinstance(metadata, Pointer):
                checkpoint.slot = metadata.slot

    def _release(self, waiters: list[asyncio.Future[Errors]]) -> None:
        errors = {each: each.error for each in self._checkpoints.values() if each.error} if waiters else {}
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(errors)
