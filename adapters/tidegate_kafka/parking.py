"""Parked messages. Kafka cannot delete one record, so the resolved ones are listed in the state topic.

Each redrive or purge adds a note of its own, so that passes at the same time lose nothing. A pass that
resolved anything ends by merging the notes that it knows of, and trimming the topic.
"""

import itertools
import uuid
import zlib
from collections.abc import AsyncIterator, Sequence
from typing import cast

from pyroaring import BitMap64

from tidegate.broker import Parked, Source
from tidegate.errors import BrokerError
from tidegate.history import NO_HISTORY
from tidegate_kafka import topics
from tidegate_kafka.cluster import EARLIEST, LATEST, Cluster
from tidegate_kafka.message import KafkaMessage, ParkedCopy, copy_headers
from tidegate_kafka.notes import Notes
from tidegate_kafka.producer import Producer
from tidegate_kafka.protocol import KafkaError, Partition
from tidegate_kafka.records import scan
from tidegate_kafka.state import pack_offsets, unpack_offsets
from tidegate_kafka.tasks import log

_RESOLVED = "resolved/"


def pack_resolved(offsets: BitMap64) -> bytes:
    return zlib.compress(pack_offsets(offsets))


def unpack_resolved(note: bytes) -> BitMap64:
    """A damaged note resolves nothing."""
    try:
        return unpack_offsets(zlib.decompress(note))
    except zlib.error, ValueError:
        return BitMap64()


class KafkaParking:
    def __init__(self, cluster: Cluster, producer: Producer, source: str, group: str) -> None:
        self._cluster = cluster
        self._producer = producer
        self._side = topics.side_topics(Source(source), group)
        self._partition = Partition(self._side.parked.name, 0)
        self._notes = Notes(cluster, producer, self._side.notes)
        self._topic_id = ""
        self._end = 0
        self._resolved = BitMap64()
        self._keys: list[str] = []
        self._source = source
        self._writing = False

    async def __aenter__(self) -> KafkaParking:
        (parked,) = await topics.examine(self._cluster, [self._side.parked._replace(required={})])
        if parked.status != "missing":
            self._topic_id = self._cluster.topic(parked.name).id
            self._end = (await self._cluster.offsets([self._partition], LATEST))[self._partition]
            for key, note in (await self._notes.read(_RESOLVED)).items():
                self._keys.append(key)
                # A note about an earlier topic of this name would hide the new one's messages.
                if key.startswith(f"{_RESOLVED}{self._topic_id}/"):
                    self._resolved |= unpack_resolved(note)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._writing and kind is None:
            try:
                await self._tidy()
            except BrokerError as error:
                log.warning("Resolved messages still take up room. %s", error)

    async def __aiter__(self) -> AsyncIterator[Parked]:
        partition = self._partition
        async for records in scan(self._cluster, partition, self._end):
            for record in records:
                if (offset := record.offset) not in self._resolved:
                    yield Parked(str(offset), record.timestamp / 1000, ParkedCopy(record, partition))

    async def redrive(self, parked: Sequence[Parked]) -> None:
        if not (fresh := await self._unresolved(parked)):
            return
        target = Partition(self._side.delay.name, 0)
        copies = [(each.key, each.body, copy_headers(each, NO_HISTORY)) for each in fresh.values()]
        outcomes = await self._producer.write_all(target, copies)
        await self._resolve([at for at, each in zip(fresh, outcomes, strict=True) if isinstance(each, int)])
        for outcome in outcomes:
            if not isinstance(outcome, int):
                raise outcome

    async def purge(self, parked: Sequence[Parked]) -> None:
        await self._resolve(list(await self._unresolved(parked)))

    async def _unresolved(self, parked: Sequence[Parked]) -> dict[int, KafkaMessage]:
        if not parked:
            return {}
        if not self._writing:
            source = self._source if await self._cluster.refresh([self._source]) else self._partition.topic
            await topics.ensure(self._cluster, [self._side.delay, self._side.state], source)
            self._writing = True
        # A paced redrive can last hours, and another pass may have purged or redriven these meanwhile.
        for note in await self._notes.newer(f"{_RESOLVED}{self._topic_id}/"):
            self._resolved |= unpack_resolved(note)
        messages = cast(list[KafkaMessage], [each.message for each in parked])
        return {message._at: message for message in messages if message._at not in self._resolved}

    async def _resolve(self, offsets: list[int]) -> None:
        if offsets:
            self._keys.append(await self._note(BitMap64(offsets)))
            self._resolved.update(offsets)

    async def _note(self, offsets: BitMap64) -> str:
        key = f"{_RESOLVED}{self._topic_id}/{uuid.uuid4().hex}"
        await self._notes.write(key, pack_resolved(offsets))
        return key

    async def _tidy(self) -> None:
        cluster, partition = self._cluster, self._partition
        await cluster.refresh([partition.topic])
        if cluster.topic_id(partition.topic) != self._topic_id:
            return
        start = (await cluster.offsets([partition], EARLIEST))[partition]
        run = zip(itertools.count(start), self._resolved.iter_equal_or_larger(start))
        waiting = start + sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], run))
        try:
            if waiting > start:
                await topics.trim(cluster, {partition: waiting})
            start = waiting
        except KafkaError as error:
            log.warning("%s", error)
        self._resolved.remove_range(0, start)
        if self._resolved:
            await self._note(self._resolved)
        await self._notes.erase(self._keys)
