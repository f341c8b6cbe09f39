"""What every rig offers."""

import asyncio
import contextlib
import itertools
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from tidegate.broker import Source
from tidegate.urls import open_broker

from .proxy import Proxy
from .sink import RecordingSink


class Record(NamedTuple):
    body: bytes | None
    key: bytes | None = None
    """On RabbitMQ, the routing key."""
    headers: Sequence[tuple[str, bytes]] = ()
    timestamp: float | None = None
    """Seconds since 1970. RabbitMQ keeps whole seconds."""


class Rig(ABC):
    """One test's corner of a broker. Leaving the `async with` closes its adapters and deletes its sources."""

    kind: str
    """One of "memory", "kafka", "rabbitmq" and "quorum"."""
    partitioned = True
    """Whether sources are logs with partitions and offsets, which every group reads whole."""

    def __init__(self, url):
        self.url = url
        self.prefix = f"t{uuid.uuid4().hex[:10]}"
        self._serial = itertools.count()
        self.groups = []
        self.group = self.new_group()
        """The group that methods use unless they are given another."""
        self._brokers = []
        self._proxies = {}
        self._sinks = []
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self):
        await self._open()
        return self

    async def __aexit__(self, *error):
        breaches = [breach for sink in self._sinks for breach in sink.breaches]
        async with self._stack:
            try:
                await asyncio.gather(*(broker.close() for broker in self._brokers))
            finally:
                await self._clean()
        assert not breaches

    def name(self, hint="source"):
        """A name that no other test uses."""
        return f"{self.prefix}-{hint}{next(self._serial)}"

    def new_group(self):
        self.groups.append(self.name("group"))
        return self.groups[-1]

    def broker(self, url=None):
        """A new adapter, not yet connected."""
        self._brokers.append(open_broker(url or self.url))
        return self._brokers[-1]

    async def proxy(self, rate=0):
        """A proxy in front of a real broker, for `rig.broker(proxy.url)`."""
        return await self._stack.enter_async_context(Proxy(self.url, rate))

    async def connect(self, group=None, *, crashable=False):
        """A new, connected adapter."""
        broker = await self._crashable() if crashable else self.broker()
        await broker.connect(group or self.group)
        return broker

    async def subscribe(self, broker, source, sink=None, read_ahead=1000):
        """Subscribe a `RecordingSink` to a source or its name, and return the sink."""
        sink = sink or RecordingSink()
        self._sinks.append(sink)
        sink.subscription = await broker.subscribe(
            Source(source) if isinstance(source, str) else source, sink
        )
        sink.subscription.resize(read_ahead)
        return sink

    async def crash(self, broker):
        """End a `crashable` adapter as kill -9 would: nothing more reaches the broker.

        On Kafka this evicts every member of the rig's groups, to save waiting for the session timeout.
        """
        self._proxies[broker].refuse()
        self._brokers.remove(broker)
        self._stack.push_async_callback(_wait, asyncio.create_task(broker.close()))

    async def produce(self, source, records):
        """Send `Record`s or plain bodies with the bare client, in order, and wait until they are stored."""
        await self._produce(source, (item if isinstance(item, Record) else Record(item) for item in records))

    async def other_reader(self, source):
        """The source and group of another application that gets whatever is produced to `source`."""
        return source, self.new_group()

    @abstractmethod
    async def source(self, partitions=1, name=None):
        """Create a source, and return its name. A queue ignores `partitions`."""

    @abstractmethod
    async def unsettled(self, source, group=None):
        """How many messages of the source itself a restarted group would start from. Copies do not count.

        Kafka counts everything after the lowest unsettled offset. RabbitMQ does not reveal held messages,
        so stop the workers first.
        """

    @abstractmethod
    async def exists(self, name): ...

    @abstractmethod
    async def delete(self, name):
        """Delete a source or a side destination. The memory broker only empties it."""

    async def _crashable(self):
        proxy = await self.proxy()
        broker = self.broker(proxy.url)
        self._proxies[broker] = proxy
        return broker

    @abstractmethod
    async def _open(self): ...

    @abstractmethod
    async def _produce(self, source, records): ...

    @abstractmethod
    async def _clean(self): ...


async def _wait(task):
    await task
