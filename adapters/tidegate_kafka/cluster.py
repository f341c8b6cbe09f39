"""Which brokers and topics exist, and which broker serves what."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from aiokafka.protocol.coordination import FindCoordinatorRequest
from aiokafka.protocol.offset import OffsetRequest

from tidegate_kafka import protocol
from tidegate_kafka.connections import Channel, Connections, UnansweredError
from tidegate_kafka.options import Address, Options
from tidegate_kafka.protocol import KafkaError, MetadataRequest, Partition, by_topic, check
from tidegate_kafka.tasks import Tasks, log, persist, wait

EARLIEST = -2
LATEST = -1

# A dead node must not use up the few seconds in which a start-up should succeed or fail.
_METADATA_TIMEOUT = 4.0
# However many requests fail, and ask for a refresh.
_REFRESH_GAP = 0.2
_REFRESH_WHILE_MISSING = 1.0
_PAUSE_WHILE_AWAY = 0.5
_QUOTA_WARNING_GAP = 60
_SILENT_COORDINATOR = "If that broker is up, __consumer_offsets may have too few in-sync replicas"


class Topic(NamedTuple):
    id: str
    leaders: dict[int, int]
    """The node that leads each partition, or -1."""
    replicas: int
    internal: bool


class Cluster:
    def __init__(self, servers: list[Address], options: Options) -> None:
        self.options = options
        self.isolation = int(options.isolation_level == "read_committed")
        self.topics: dict[str, Topic] = {}
        self.errors: dict[str, int] = {}
        """Why each topic that was asked for is not in `topics`."""
        self.fault: str | None = None
        self.closed = False
        self.watched: Counter[str] = Counter()
        """The topics to keep fresh, each with the number of its users."""
        self.listeners: list[Callable[[], None]] = []
        """Called when a topic, a leader or a fault has changed."""
        self._connections = Connections(options)
        self.send = self._connections.send
        self.release = self._connections.release
        self._servers = servers
        self._informant = servers[0]
        self.nodes: dict[int, Address] = {}
        self._controller = -1
        self._coordinators: dict[str, Address] = {}
        self._doubted = asyncio.Event()
        self._warned_until = 0.0
        self._quota_warned_at: dict[tuple[Address, str], float] = {}
        self._tasks = Tasks()

    async def start(self) -> None:
        await self.refresh([])
        self._tasks.repeat(self._watch)

    async def close(self) -> None:
        self.closed = True
        self._connections.close()
        await self._tasks.stop()

    def doubt(self) -> None:
        """Refresh soon, because a request failed."""
        self._doubted.set()

    def announce(self) -> None:
        for listener in list(self.listeners):
            listener()

    def forget(self, name: str, *, watched: bool) -> None:
        """One user has done with a topic, which it may have `watched`. What is known goes with the last."""
        self.watched[name] -= watched
        if self.watched[name] <= 0:
            del self.watched[name]
            self.topics.pop(name, None)
            self.errors.pop(name, None)

    async def refresh(self, names: Collection[str] | None) -> list[str]:
        """Look up these topics, or all, without creating any. Returns those that exist."""
        reply = await self._metadata(names)
        nodes = {node: (host, port) for node, host, port, _ in reply.brokers}
        changed = nodes != self.nodes or self.fault is not None
        self.nodes, self._controller, self.fault = nodes, reply.controller_id, None
        if names is None:
            kept = {name for _, name, *_ in reply.topics} | self.watched.keys()
            self.topics = {name: topic for name, topic in self.topics.items() if name in kept}
        for code, name, high, low, internal, partitions, _ in reply.topics:
            before = self.topics.get(name), self.errors.get(name)
            if partitions:
                leaders = {number: leader for _, number, leader, *_ in partitions}
                replicas = min(len(replicas) for _, _, _, _, replicas, *_ in partitions)
                topic_id = f"{high % 2**64:016x}{low % 2**64:016x}"
                self.topics[name] = Topic(topic_id, leaders, replicas, internal)
                self.errors.pop(name, None)
            else:
                self.topics.pop(name, None)
                self.errors[name] = code
            changed |= before != (self.topics.get(name), self.errors.get(name))
        if changed:
            self.announce()
        return [name for _, name, *_ in reply.topics if name in self.topics]

    def topic(self, name: str) -> Topic:
        if name not in self.topics:
            code = self.errors.get(name) or protocol.UNKNOWN_TOPIC
            cause = "it does not exist" if code == protocol.UNKNOWN_TOPIC else None
            raise KafkaError(code, f"Cannot use the topic {name!r}", cause)
        return self.topics[name]

    def topic_id(self, name: str) -> str | None:
        """It changes when the topic is recreated, and is `None` while it is missing."""
        topic = self.topics.get(name)
        return None if topic is None else topic.id

    def partitions(self, name: str) -> list[Partition]:
        return [Partition(name, number) for number in sorted(self.topic(name).leaders)]

    def find_leader(self, partition: Partition) -> Address | None:
        topic = self.topics.get(partition.topic)
        return None if topic is None else self.nodes.get(topic.leaders.get(partition.number, -1))

    def leader(self, partition: Partition) -> Address:
        if (address := self.find_leader(partition)) is None:
            self.topic(partition.topic)
            raise KafkaError(protocol.NO_LEADER, f"Cannot use {partition}")
        return address

    async def ask_controller(self, request: Any) -> Any:
        return await self.send(self.nodes.get(self._controller, self._informant), "admin", request)

    async def ask_coordinator(
        self, group: str, channel: Channel, request: Any, timeout: float | None = None
    ) -> Any:
        if (address := self._coordinators.get(group)) is None:
            found = await self.send(self._informant, "control", FindCoordinatorRequest(group, 0))
            check(found.error_code, f"Cannot use the group {group!r}")
            address = self._coordinators[group] = found.host, found.port
        try:
            return await self.send(address, channel, request, timeout)
        except KafkaError as error:
            self._coordinators.pop(group, None)
            self.doubt()
            if isinstance(error, UnansweredError) and error.code == protocol.TIMED_OUT:
                asked = type(request).__name__.removesuffix("Request")
                cause = f"{error.cause} to {asked} for the group {group!r}. {_SILENT_COORDINATOR}"
                raise UnansweredError(error.code, address, cause) from None
            raise

    def check_group(self, group: str, code: int, what: str) -> None:
        if code in {protocol.NO_COORDINATOR, protocol.NOT_COORDINATOR}:
            self._coordinators.pop(group, None)
        check(code, what)

    async def offsets(
        self, partitions: Iterable[Partition], at: int, isolation: int | None = None
    ) -> dict[Partition, int]:
        """The first offset at or after a time in milliseconds (-1 if none), `EARLIEST` or `LATEST`."""
        wanted = list(partitions)
        level = self.isolation if isolation is None else isolation

        async def attempt() -> dict[Partition, int]:
            found = {}
            for address, rows in self.by_leader(dict.fromkeys(wanted, at)).items():
                reply = await self.send(address, "control", OffsetRequest(-1, level, rows))
                for name, answers in reply.topics:
                    for number, code, _, offset in answers:
                        check(code, f"Cannot list the offsets of {Partition(name, number)}")
                        found[Partition(name, number)] = offset
            return found

        return await self.persist(attempt, {partition.topic for partition in wanted})

    def by_leader(self, values: Mapping[Partition, int]) -> dict[Address, list[tuple[str, list[Any]]]]:
        rows: dict[Address, list[tuple[str, Any]]] = {}
        for partition, value in values.items():
            rows.setdefault(self.leader(partition), []).append((partition.topic, (partition.number, value)))
        return {address: by_topic(each) for address, each in rows.items()}

    async def persist[T](self, attempt: Callable[[], Awaitable[T]], topics: Collection[str]) -> T:
        """Follow the leaders of these topics while they move, for a few seconds."""

        async def follow() -> T:
            try:
                return await attempt()
            except KafkaError as error:
                await self.refresh(topics)
                error.passing &= all(name in self.topics for name in topics)
                raise

        return await persist(follow, self.options.request_timeout / 2)

    async def outwait[T](self, step: Callable[[], Awaitable[T]], patience: float) -> T:
        """Repeat a step of a start-up while a broker is stalled or away, for `patience` seconds."""
        deadline = time.monotonic() + patience
        while True:
            try:
                return await step()
            except KafkaError as error:
                if time.monotonic() > deadline or not await self._connections.is_interruption(error):
                    raise
                if time.monotonic() > self._warned_until:
                    self._warned_until = deadline
                    log.warning("%s. Trying again for up to %g s", error, patience)
            await asyncio.sleep(_PAUSE_WHILE_AWAY)

    async def obey_quota(self, address: Address, what: str, milliseconds: int) -> None:
        """Wait as a reply has asked. Until then the broker reads nothing from that connection."""
        now, client = time.monotonic(), self.options.client_id
        if now > self._quota_warned_at.get((address, what), -math.inf) + _QUOTA_WARNING_GAP:
            self._quota_warned_at[address, what] = now
            log.warning("Kafka at %s:%d holds back the %s of %r by a quota", *address, what, client)
        await asyncio.sleep(milliseconds / 1000)

    async def _metadata(self, names: Collection[str] | None) -> Any:
        # Keep to one node, since nodes learn of a change at different moments.
        failures = []
        timeout = min(_METADATA_TIMEOUT, self.options.request_timeout)
        for address in dict.fromkeys([self._informant, *self.nodes.values(), *self._servers]):
            try:
                reply = await self.send(address, "control", MetadataRequest(names), timeout)
            except KafkaError as error:
                failures.append(error)
            else:
                self._informant = address
                return reply
        if self.fault != str(failures[0]):
            self.fault = str(failures[0])
            self.announce()
        raise failures[0]

    async def _watch(self) -> None:
        await asyncio.sleep(_REFRESH_GAP)
        if self.fault is None:
            age = self.options.metadata_max_age
            missing = any(name not in self.topics for name in self.watched)
            await wait(self._doubted, min(age, _REFRESH_WHILE_MISSING) if missing else age)
        await self.refresh(list(self.watched))
