"""Broadcasts within a group, through one compacted topic.

A kept value is stored under its own key. All others share one key, so that compaction clears them away.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator

from tidegate.errors import BrokerError
from tidegate.history import PREFIX
from tidegate_kafka import protocol, topics
from tidegate_kafka.cluster import Cluster
from tidegate_kafka.connections import Channel
from tidegate_kafka.producer import Producer
from tidegate_kafka.protocol import KafkaError, Partition
from tidegate_kafka.records import Record, UnreadableError, all_records, read
from tidegate_kafka.tasks import log

_KEPT = b"1/kept/"
_PASSING = b"1/passing"
_KEY = f"{PREFIX}key"
_POLL = 2.0
_RETRY = 0.5


class Fleet:
    def __init__(self, cluster: Cluster, producer: Producer, group: str) -> None:
        self.spec = topics.fleet_topic(group)
        self._cluster = cluster
        self._producer = producer
        self._partition = Partition(self.spec.name, 0)
        self._checked: str | None = None
        self._lock = asyncio.Lock()

    async def broadcast(self, key: str, value: bytes | None, *, keep: bool) -> None:
        await self.ensure()
        if keep:
            await self._producer.write(self._partition, _KEPT + key.encode(), value, codec=None)
        else:
            await self._producer.write(self._partition, _PASSING, value, [(_KEY, key.encode())], codec=None)

    async def listen(self) -> AsyncIterator[tuple[str, bytes | None]]:
        channel = f"fleet {uuid.uuid4()}"
        try:
            async for item in self._listen(channel):
                yield item
        finally:
            self._cluster.release(channel)

    async def _listen(self, channel: Channel) -> AsyncIterator[tuple[str, bytes | None]]:
        topic_id = await self.ensure()
        kept: dict[str, bytes | None] | None = {}
        position, deaf = 0, False
        while not self._cluster.closed:
            try:
                current = await self.ensure()
                if current != topic_id:
                    topic_id, position = current, 0
                wait = _POLL if kept is None else 0
                chunk = await read(self._cluster, self._partition, position, wait=wait, channel=channel)
                records = all_records(self._partition, chunk)
            except UnreadableError as error:
                log.warning("Passing a damaged broadcast in %r", self.spec.name)
                position = error.stop
                continue
            except BrokerError as error:
                if isinstance(error, KafkaError) and error.code == protocol.OUT_OF_RANGE:
                    position = 0
                elif _lasts(error) and not self._cluster.closed:
                    if kept is not None:
                        raise
                    if not deaf:
                        log.warning("No new order is heard, and group-wide rates will trickle. %s", error)
                    deaf = True
                await asyncio.sleep(_RETRY)
                continue
            if deaf:
                log.info("Orders are heard again")
                deaf = False
            position = chunk.stop
            for record in records:
                if (key := _key(record)) is None:
                    continue
                if kept is None:
                    yield key, record.value
                elif record.key != _PASSING:
                    kept[key] = record.value
            if kept is not None and position >= chunk.end:
                for key, value in kept.items():
                    if value is not None:
                        yield key, value
                kept = None
                yield "", None

    async def ensure(self) -> str:
        cluster, name = self._cluster, self.spec.name
        async with self._lock:
            if self._checked is None or cluster.topic_id(name) != self._checked:
                await topics.ensure(cluster, [self.spec])
                self._checked = topics.identify(cluster, name, self._checked)
                cluster.watched[name] = 1
            return cluster.topic(name).id


def _lasts(error: BrokerError) -> bool:
    """A deleted topic is made again at the next try."""
    return not isinstance(error, KafkaError) or not (error.passing or error.code == protocol.UNKNOWN_TOPIC)


def _key(record: Record) -> str | None:
    key = record.key or b""
    if key.startswith(_KEPT):
        return key.removeprefix(_KEPT).decode(errors="replace") or None
    if key == _PASSING:
        return (dict(record.headers).get(_KEY) or b"").decode(errors="replace") or None
    return None
