"""Fetching records, and decoding them a batch at a time."""

import asyncio
import struct
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import google_crc32c
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.memory_records import MemoryRecords

from tidegate.errors import BrokerError
from tidegate_kafka import protocol
from tidegate_kafka.cluster import EARLIEST, Cluster
from tidegate_kafka.connections import Channel
from tidegate_kafka.protocol import FetchRequest, Partition, by_topic, check

Header = tuple[str, bytes | None]
Headers = Sequence[Header]

# Enough to make a round trip's cost (0.2 ms) small beside that of its records. One batch may exceed it.
RESPONSE_BYTES = 1 << 20
NO_SESSION = 0, -1
# A broker forgets what a client has read after 11 s by default. This allows for a few such turns.
_QUOTA_PATIENCE = 40

# A batch starts with its first offset, the length of the rest, the format's version, a checksum, and its
# last offset as a difference. The formats from before Kafka 0.11 have the last offset in place of the first.
_HEAD = struct.Struct(">qI4xbI2xI")
_BEFORE_REST, _BEFORE_CHECKED = 12, 21


class Record(Protocol):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers


class Chunk(NamedTuple):
    """One partition's part of a fetch response."""

    start: int
    """The offset asked for. The first batch may begin before it."""
    stop: int
    """The offset after its last whole batch."""
    end: int
    """The offset after the last record that the partition has for us now."""
    data: bytes
    aborted: Sequence[tuple[int, int]]
    """The producer and first offset of each aborted transaction."""


class UnreadableError(BrokerError):
    def __init__(self, partition: Partition, first: int, stop: int, cause: Exception) -> None:
        super().__init__(
            f"Cannot read offsets {first} to {stop - 1} of {partition} ({type(cause).__name__}). To pass "
            f"them, let the group commit {first}. For a source, then stop the group and reset this partition "
            f"to {stop} with kafka-consumer-groups. For a side topic, delete its records before {stop} with "
            "kafka-delete-records"
        )
        self.first = first
        self.stop = stop


def fetch_request(
    cluster: Cluster,
    wanted: Iterable[tuple[Partition, tuple[int, int]]],
    wait: float,
    session: tuple[int, int] = NO_SESSION,
    forgotten: Iterable[Partition] = (),
) -> FetchRequest:
    """`wanted` gives each partition's offset and its most bytes."""
    rows = by_topic((topic, (number, -1, offset, -1, size)) for (topic, number), (offset, size) in wanted)
    limits = round(wait * 1000), 1, RESPONSE_BYTES
    return FetchRequest(-1, *limits, cluster.isolation, *session, rows, by_topic(forgotten))


def to_chunk(cluster: Cluster, start: int, answer: Sequence[Any]) -> Chunk:
    _, _, high_watermark, last_stable, _, aborted, data = answer
    data = data or b""
    stop = max([start, *_stops(data)])
    return Chunk(start, stop, last_stable if cluster.isolation else high_watermark, data, aborted or ())


def batches(
    partition: Partition, chunk: Chunk, needed: Callable[[int, int], bool] | None = None
) -> Iterator[tuple[list[Record], int]]:
    """Each batch's records from `chunk.start` on, with the offset after that batch.

    Transaction markers and aborted batches come with no records. So does a batch whose range of offsets
    is not `needed`, which stays packed. Of an unreadable batch, the records before the bad one come first,
    and then `UnreadableError` is raised.
    """
    position = chunk.start
    aborted = sorted(chunk.aborted, key=lambda each: each[1], reverse=True)
    aborting: set[int] = set()
    buffer = MemoryRecords(chunk.data)
    at = 0
    while position < chunk.stop:
        records: list[Record] = []
        failure = None
        try:
            batch = buffer.next_batch()
            _, length, version, checksum, _ = _HEAD.unpack_from(chunk.data, at)
            start, at = at + _BEFORE_CHECKED, at + _BEFORE_REST + length
            # aiokafka's own check does without the processor's CRC instruction, and takes ten times as long.
            if not (
                google_crc32c.value(chunk.data[start:at]) == checksum if version > 1 else batch.validate_crc()
            ):
                raise BadChecksum
            stop = max(position, batch.next_offset)
            while aborted and aborted[-1][1] <= batch.base_offset:
                aborting.add(aborted.pop()[0])
            if batch.is_control_batch:
                if any(ControlRecord.parse(marker.key) == ABORT_MARKER for marker in batch):
                    aborting.discard(batch.producer_id)
            elif aborting and batch.is_transactional and batch.producer_id in aborting:
                pass
            elif needed is None or needed(position, stop):
                records.extend(batch)
        except Exception as error:  # Each codec has its own.
            failure = error
            stop = max(position, records[-1].offset + 1) if records else position
        if records and records[0].offset < position:
            records = [record for record in records if record.offset >= position]
        # It holds all that was unpacked, and this generator may stay suspended for long.
        batch = None
        yield records, stop
        position = stop
        if failure is not None:
            after = next((after for after in _stops(chunk.data) if after > stop), chunk.stop)
            raise UnreadableError(partition, stop, after, failure)


def all_records(partition: Partition, chunk: Chunk) -> list[Record]:
    return [record for records, _ in batches(partition, chunk) for record in records]


class BadChecksum(Exception):
    pass


async def read(
    cluster: Cluster,
    partition: Partition,
    offset: int,
    size: int = RESPONSE_BYTES,
    wait: float = 0,
    channel: Channel = "read",
) -> Chunk:
    """One fetch, outside any group. If `offset` is gone, the chunk starts where the log does now."""
    deadline = time.monotonic() + _QUOTA_PATIENCE

    async def attempt() -> Chunk:
        nonlocal offset
        request = fetch_request(cluster, [(partition, (offset, size))], wait)
        timeout = wait + cluster.options.request_timeout
        while True:
            reply = await cluster.send(cluster.leader(partition), channel, request, timeout)
            if reply.topics or not reply.throttle_time_ms or time.monotonic() > deadline:
                break
            await asyncio.sleep(min(reply.throttle_time_ms / 1000, _QUOTA_PATIENCE))
        check(reply.error_code, f"Cannot read {partition}")
        for _, (answer,) in reply.topics:
            if answer[1] == protocol.OUT_OF_RANGE:
                start = (await cluster.offsets([partition], EARLIEST))[partition]
                if start > offset:
                    offset = start
                    return await attempt()
            check(answer[1], f"Cannot read {partition}")
            return to_chunk(cluster, offset, answer)
        cause = f"throttled by a quota. Raise it, or use another client_id than {cluster.options.client_id!r}"
        raise protocol.KafkaError(protocol.TIMED_OUT, f"Cannot read {partition}", cause)

    return await cluster.persist(attempt, [partition.topic])


async def scan(
    cluster: Cluster, partition: Partition, stop: int | None = None, *, start: int = 0
) -> AsyncIterator[list[Record]]:
    """The batches of a side topic, from `start` up to `stop` or to its present end."""
    position = start
    while stop is None or position < stop:
        chunk = await read(cluster, partition, position)
        stop = chunk.end if stop is None else min(stop, chunk.end)
        for records, _ in batches(partition, chunk):
            yield [record for record in records if record.offset < stop]
        position = chunk.stop


def _stops(data: bytes) -> list[int]:
    """The offset after each whole batch. A response may end in the middle of one."""
    stops = []
    at, size = 0, len(data)
    while at + _HEAD.size <= size:
        first, length, version, _, last_delta = _HEAD.unpack_from(data, at)
        at += _BEFORE_REST + length
        if at <= size:
            stops.append(first + 1 + (last_delta if version > 1 else 0))
    return stops
