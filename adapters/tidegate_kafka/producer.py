"""Writing records: batched, in order, and confirmed by every in-sync replica."""

import asyncio
import itertools
import math
import random
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from aiokafka.partitioner import murmur2
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder

from tidegate.errors import BrokerError
from tidegate_kafka.cluster import Cluster
from tidegate_kafka.options import Address
from tidegate_kafka.protocol import UNKNOWN_TOPIC, KafkaError, Partition, by_topic
from tidegate_kafka.records import Header, Headers
from tidegate_kafka.targets import Targets
from tidegate_kafka.tasks import BACK_OFF, Tasks

# A reader decodes a whole batch at once, so keep it small. One record may exceed it.
_BATCH_BYTES = 128 << 10
_REQUEST_BYTES = 4 << 20
# A broker's default `socket.request.max.bytes`. It answers more by closing the connection, with no reason.
_LARGEST_RECORD = 100 << 20
_ALL_REPLICAS = -1
_CODECS = {
    None: DefaultRecordBatch.CODEC_NONE,
    "gzip": DefaultRecordBatch.CODEC_GZIP,
    "snappy": DefaultRecordBatch.CODEC_SNAPPY,
    "lz4": DefaultRecordBatch.CODEC_LZ4,
    "zstd": DefaultRecordBatch.CODEC_ZSTD,
}

Outgoing = tuple[bytes | None, bytes | None, list[Header]]
"""A record's key, value and headers."""
Outcome = int | BrokerError
"""A record's offset, or why it has none."""


class _Write(NamedTuple):
    timestamp: int
    deadline: float
    unanswered: list[Outgoing]
    outcomes: list[Outcome]
    answered: asyncio.Future[None]


class _Queue:
    """One partition's writes. They stay at the front until they are answered, which keeps their order."""

    def __init__(self, codec: str | None) -> None:
        self.codec = codec
        self.writes: deque[_Write] = deque()
        self.busy = False
        self.alone = 0
        """How many records to send singly, because the broker refuses a batch whole for one bad one."""

    def count(self, due_before: float = math.inf) -> int:
        return sum(len(write.unanswered) for write in self.writes if write.deadline < due_before)

    def build(self) -> tuple[int, bytes]:
        """The next batch, and how many records it holds."""
        builder = DefaultRecordBatchBuilder(2, _CODECS[self.codec], 0, -1, -1, -1, _BATCH_BYTES)
        count = 0
        for timestamp, _, records, _, _ in self.writes:
            for key, value, headers in records:
                if (count and self.alone) or builder.append(count, timestamp, key, value, headers) is None:
                    return count, bytes(builder.build())
                count += 1
        return count, bytes(builder.build())

    def answer(self, count: int, outcome: Outcome) -> None:
        """Of the first `count` records. An offset is that of the first."""
        self.alone = max(self.alone - count, 0)
        outcomes = itertools.count(outcome) if isinstance(outcome, int) else itertools.repeat(outcome)
        while count:
            _, _, records, given, answered = self.writes[0]
            part = min(count, len(records))
            given += itertools.islice(outcomes, part)
            del records[:part]
            count -= part
            if not records:
                self.writes.popleft()
                if not answered.done():
                    answered.set_result(None)


class Producer:
    """Not idempotent, since one refused record would then block its partition. A retry may store twice."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._loop = asyncio.get_running_loop()
        self._queues: dict[Partition, _Queue] = {}
        self._sending: set[Address] = set()
        self._targets = Targets(cluster)
        self._scheduled = False
        self._closed = False
        self._keyless = random.getrandbits(31)
        """Keyless records that are sent together share a batch. Drawn, since a count can fall into step."""
        self._tasks = Tasks()

    async def publish(self, topic: str, key: bytes | None, value: bytes | None, headers: Headers) -> None:
        """Choose the partition as Java's and aiokafka's producers do."""
        if DefaultRecordBatchBuilder.size_of(key, value, list(headers)) > _LARGEST_RECORD:
            raise BrokerError(f"Cannot publish to {topic!r}: the record is over {_LARGEST_RECORD >> 20} MiB")
        size = await self._targets.size(topic)
        choice = self._keyless if key is None else murmur2(key) & 0x7FFFFFFF
        partition = Partition(topic, choice % size)
        await self.write(partition, key, value, headers, self._cluster.options.compression_type)

    async def write(
        self,
        partition: Partition,
        key: bytes | None,
        value: bytes | None,
        headers: Headers = (),
        codec: str | None = "zstd",
    ) -> int:
        """Returns the record's offset."""
        record = key, value, list(headers)
        # Raises for a value of the wrong type, which would otherwise fail its whole batch.
        DefaultRecordBatchBuilder.size_of(*record)
        (outcome,) = await self.write_all(partition, [record], codec)
        if isinstance(outcome, BrokerError):
            raise outcome
        return outcome

    async def write_all(
        self, partition: Partition, records: Sequence[Outgoing], codec: str | None = "zstd"
    ) -> list[Outcome]:
        """One record or more, each of which may fail alone. Their timestamp is the present, rounded up."""
        if self._closed:
            raise BrokerError("The connection to Kafka is closed")
        if (queue := self._queues.get(partition)) is None:
            queue = self._queues[partition] = _Queue(codec)
        deadline = self._loop.time() + self._cluster.options.request_timeout
        write = _Write(math.ceil(time.time() * 1000), deadline, list(records), [], self._loop.create_future())
        queue.writes.append(write)
        self._schedule()
        await write.answered
        return write.outcomes

    async def close(self) -> None:
        self._closed = True
        self._tasks.cancel()
        for queue in self._queues.values():
            queue.answer(queue.count(), BrokerError("The connection closed before Kafka confirmed"))
        self._queues.clear()
        await self._tasks.stop()

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        """Start one request for each broker that has none."""
        self._scheduled = False
        self._keyless = random.getrandbits(31)
        ready: dict[Address, list[Partition]] = defaultdict(list)
        for partition, queue in list(self._queues.items()):
            if queue.busy:
                continue
            while queue.writes and queue.writes[0].answered.cancelled():
                queue.answer(len(queue.writes[0].unanswered), 0)
            if not queue.writes:
                del self._queues[partition]
                continue
            try:
                address = self._cluster.leader(partition)
            except KafkaError as error:
                self._failed(partition, 0, error)
            else:
                if address not in self._sending:
                    ready[address].append(partition)
        for address, partitions in ready.items():
            self._sending.add(address)
            for partition in partitions:
                self._queues[partition].busy = True
            self._tasks.start(self._send(address, partitions))

    async def _send(self, address: Address, partitions: list[Partition]) -> None:
        unanswered = dict.fromkeys(partitions, 0)
        failure = KafkaError(0, "Cannot write to Kafka", "its reply left out a partition")
        throttle = 0
        try:
            reply = await self._cluster.send(address, "produce", self._request(unanswered))
            throttle = reply.throttle_time_ms
            for topic, answers in reply.topics:
                for number, code, offset, *_ in answers:
                    partition = Partition(topic, number)
                    count = unanswered.pop(partition)
                    if code:
                        refusal = KafkaError(code, f"Kafka refused a record for {topic!r}")
                        self._failed(partition, count, refusal)
                    else:
                        self._queues[partition].answer(count, offset)
                        self._queues[partition].busy = False
        except KafkaError as error:
            failure = error
        except Exception as error:
            failure = KafkaError(0, "Cannot write to Kafka", f"the client raised {type(error).__name__}")
        for partition, count in unanswered.items():
            self._failed(partition, count, failure)
        if throttle:
            # A request sent now could time out unread, and be stored both then and when it is repeated.
            await self._cluster.obey_quota(address, "writes", throttle)
        self._sending.discard(address)
        self._schedule()

    def _request(self, counts: dict[Partition, int]) -> ProduceRequest:
        """Fills in how many records of each partition it holds, and drops those that must wait."""
        rows = []
        size = 0
        for partition in list(counts):
            if size < _REQUEST_BYTES:
                # To the back, so that those left out go first next time.
                queue = self._queues[partition] = self._queues.pop(partition)
                counts[partition], batch = queue.build()
                rows.append((partition.topic, (partition.number, batch)))
                size += len(batch)
            else:
                self._queues[partition].busy = False
                del counts[partition]
        timeout_ms = round(self._cluster.options.request_timeout * 1000)
        return ProduceRequest(None, _ALL_REPLICAS, timeout_ms, by_topic(rows))

    def _failed(self, partition: Partition, count: int, error: KafkaError) -> None:
        queue = self._queues[partition]
        if error.passing:
            gone = error.code == UNKNOWN_TOPIC and partition.topic not in self._cluster.topics
            queue.answer(queue.count(math.inf if gone else self._loop.time()), error)
            queue.busy = True
            self._tasks.start(self._back_off(partition.topic, queue))
            return
        if count > 1:
            queue.alone = count
        else:
            queue.answer(count or queue.count(), error)
        queue.busy = False

    async def _back_off(self, topic: str, queue: _Queue) -> None:
        if topic not in self._cluster.watched:
            self._cluster.watched[topic] += 1
        self._cluster.doubt()
        await asyncio.sleep(BACK_OFF)
        queue.busy = False
        self._schedule()
