"""The adapter's public face."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import Any, NamedTuple

from tidegate.broker import Broker, Destination, Parking, Sink, Source, Subscription
from tidegate.errors import BrokerError, ConfigError
from tidegate.units import DurationLike
from tidegate_kafka import options, ranges, topics
from tidegate_kafka.cluster import Cluster
from tidegate_kafka.fleet import Fleet
from tidegate_kafka.member import Member
from tidegate_kafka.notes import Notes
from tidegate_kafka.parking import KafkaParking
from tidegate_kafka.producer import Producer
from tidegate_kafka.subscription import KafkaSubscription
from tidegate_kafka.topology import Topology

# A replay is a static member of a group of its own, so that it resumes at once after a crash.
_REPLAY_INSTANCE = "replay"
# How long a start waits for a broker that has stalled or gone away: briefly in the steps that commands take
# too, and otherwise for as long as a broker takes to restart.
_BRIEF_PATIENCE, _WORKER_PATIENCE = 10.0, 60.0


class _Link(NamedTuple):
    group: str
    cluster: Cluster
    producer: Producer
    fleet: Fleet


class Kafka(Broker):
    """`Kafka("kafka://host:9092", start_from="latest")`. docs/kafka.md lists the options.

    Each can also be given in the URL's query. The connection's options have aiokafka's names.
    """

    keyed = True

    def __init__(
        self,
        url: str,
        *,
        start_from: str | float | datetime | None = None,
        session_timeout: DurationLike | None = None,
        drain_timeout: DurationLike | None = None,
        replication_factor: int | None = None,
        partitions: int | None = None,
        **client_options: Any,
    ) -> None:
        given = {
            "start_from": start_from,
            "session_timeout": session_timeout,
            "drain_timeout": drain_timeout,
            "replication_factor": replication_factor,
            "partitions": partitions,
            **client_options,
        }
        self._servers, self._options = options.parse(
            url, {name: value for name, value in given.items() if value is not None}
        )
        self._current: _Link | None = None
        self._members: dict[str, Member] = {}
        self._subscriptions: set[KafkaSubscription] = set()

    def __repr__(self) -> str:
        return f"<Kafka at {','.join(f'{host}:{port}' for host, port in self._servers)}>"

    async def connect(self, group: str) -> None:
        topics.check_name(group, "a group's name")
        await self.close()
        cluster = Cluster(self._servers, self._options)
        producer = Producer(cluster)
        link = _Link(group, cluster, producer, Fleet(cluster, producer, group))
        try:
            await cluster.outwait(cluster.start, _BRIEF_PATIENCE)
        except BaseException:
            await cluster.close()
            raise
        self._current = link

    @property
    def connected(self) -> bool:
        return self._current is not None and self._current.cluster.fault is None

    async def close(self) -> None:
        if (link := self._current) is None:
            return
        self._current = None
        try:
            await asyncio.gather(*(subscription.close() for subscription in list(self._subscriptions)))
        finally:
            await link.producer.close()
            await link.cluster.close()

    async def subscribe(self, source: Source, sink: Sink) -> Subscription:
        link = self._link
        topology = Topology(link.cluster, link.producer, source, link.group)
        name, instance = link.group, self._options.group_instance_id
        if source.replay:
            name, instance = f"{link.group}.replay.{source.replay.name}.{source.name}", _REPLAY_INSTANCE

        async def prepare() -> None:
            await topology.check(now=True)
            await link.fleet.ensure()

        await link.cluster.outwait(prepare, _WORKER_PATIENCE)
        if source.replay and topology.missing:
            raise BrokerError(topology.missing)
        if link is not self._current:
            raise BrokerError("The connection to Kafka is closed")
        if name not in self._members:
            self._members[name] = Member(link.cluster, link.producer, name, instance)
        if source.name in self._members[name].group.seats:
            raise ConfigError(f"The topic {source.name!r} is subscribed to already")
        subscription = KafkaSubscription(self._members[name], topology, sink, self._unsubscribed)
        self._subscriptions.add(subscription)
        return subscription

    async def publish(
        self, target: str, body: bytes | None, key: bytes | None, headers: Sequence[tuple[str, bytes]]
    ) -> None:
        await self._link.producer.publish(target, key, body, headers)

    async def sources(self) -> list[str]:
        cluster = self._link.cluster
        names = await cluster.outwait(lambda: cluster.refresh(None), _BRIEF_PATIENCE)
        return topics.without_side_topics([name for name in names if not cluster.topics[name].internal])

    async def inspect(self, source: Source) -> list[Destination]:
        link = self._link
        side = topics.side_topics(source, link.group)
        specs = [topics.Spec(source.name, None, {}, {}), *side, link.fleet.spec]
        # Only here: a worker runs on with a topic that is too small, as a refused copy loses nothing.
        return await topics.examine(link.cluster, specs, await topics.copy_bytes(link.cluster, source.name))

    async def count(self, source: Source) -> int:
        link = self._link
        notes = Notes(link.cluster, link.producer, topics.side_topics(Source(source.name), link.group).notes)
        return await ranges.count(link.cluster, notes, source)

    def parking(self, source: str) -> AbstractAsyncContextManager[Parking]:
        link = self._link
        return KafkaParking(link.cluster, link.producer, source, link.group)

    async def broadcast(self, key: str, value: bytes | None, *, keep: bool) -> None:
        await self._link.fleet.broadcast(key, value, keep=keep)

    async def listen(self) -> AsyncIterator[tuple[str, bytes | None]]:
        async for item in self._link.fleet.listen():
            yield item

    @property
    def _link(self) -> _Link:
        if self._current is None:
            raise BrokerError("The Kafka adapter is not connected")
        return self._current

    async def _unsubscribed(self, subscription: KafkaSubscription) -> None:
        self._subscriptions.discard(subscription)
        member = subscription.member
        if not member.group.seats and self._members.get(member.group.name) is member:
            await self._members.pop(member.group.name).close()
