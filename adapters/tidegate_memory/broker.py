"""The adapter: one connection to a store."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager

from tidegate.broker import Broker, Destination, Parking, Replay, Sink, Source, Subscription
from tidegate.clock import running_clock
from tidegate.errors import BrokerError, ConfigError
from tidegate.message import Message
from tidegate_memory.log import Log
from tidegate_memory.message import MemoryMessage
from tidegate_memory.parking import MemoryParking
from tidegate_memory.progress import Progress
from tidegate_memory.store import Group, Inbox, Store
from tidegate_memory.subscription import MemorySubscription

_URL = re.compile(r"memory:///?(?:\?partitions=([1-9][0-9]{0,3}))?", re.IGNORECASE)


class Memory(Broker):
    """A Kafka-like broker that lives in this object. It keeps every message until `truncate`.

    A source exists from its first use, with one partition, or N with `memory://?partitions=N`.
    Use it from one event loop at a time.
    """

    keyed = True

    def __init__(self, url: str = "memory://") -> None:
        if not (match := _URL.fullmatch(url.strip())):
            raise ConfigError("The URL must be memory:// or memory://?partitions=N, with N from 1 to 9999")
        self._store = Store(int(match[1] or 1))
        self._group: Group | None = None
        self._subscriptions: list[MemorySubscription] = []

    def twin(self) -> Memory:
        """Another connection to the same store, as a second worker would have."""
        twin = Memory()
        twin._store = self._store
        return twin

    def crash(self) -> None:
        """Drop this connection as kill -9 would. Its sinks are not told, and their leases end.

        Held messages come back with their stored history, or else `SUSPECTED`.
        """
        self._disconnect(crashed=True)

    def create(self, source: str, partitions: int) -> None:
        """Give a source its number of partitions, before its first use."""
        if partitions < 1:
            raise ConfigError(f"{source!r} needs at least 1 partition, not {partitions}")
        found = len(self._store.logs.setdefault(source, Log(source, partitions)).partitions)
        if found != partitions:
            raise ConfigError(f"{source!r} is in use already, and its number of partitions is {found}")

    def append(
        self,
        source: str,
        body: bytes | None,
        key: bytes | None = None,
        headers: Iterable[tuple[str, bytes | None]] = (),
        timestamp: float | None = None,
    ) -> None:
        """Add a message at once, connected or not. Unless dated, it gets the time of the running loop."""
        self._store.log(source).append(body, key, headers, _wall() if timestamp is None else timestamp)

    def published(self, target: str) -> list[Message]:
        """Everything published or appended to `target`, in that order, whether or not it was handled."""
        return [MemoryMessage(record) for record in self._store.logs.get(target, ())]

    def unsettled(self, source: str, group: str) -> int:
        """How many messages the group has yet to finish: unread, held, set aside or delayed."""
        progress = self._progress(source, self._store.groups[group])
        owners = [member.assignment for member in self._store.members[progress] if member.assignment]
        owned = sum(len(owner.held) + sum(owner.lanes.values()) for owner in owners)
        return owned + sum(cursor.waiting for cursor in progress.cursors)

    def truncate(self, source: str) -> None:
        """Remove the source's records, as retention would. Groups keep those that they have read."""
        self._store.log(source).truncate()

    async def connect(self, group: str) -> None:
        self._group = self._store.groups[group]

    @property
    def connected(self) -> bool:
        return self._group is not None

    async def close(self) -> None:
        self._disconnect(crashed=False)

    async def subscribe(self, source: Source, sink: Sink) -> Subscription:
        progress = self._store.progress(self._joined(), source)
        subscription = MemorySubscription(progress, self._store.members[progress], sink)
        self._subscriptions = [each for each in self._subscriptions if not each.closed] + [subscription]
        return subscription

    async def publish(
        self, target: str, body: bytes | None, key: bytes | None, headers: Sequence[tuple[str, bytes]]
    ) -> None:
        self._joined()
        self.append(target, body, key, headers)
        # A confirm takes a turn of the loop. Without it, a publishing loop would starve the consumers.
        await asyncio.sleep(0)

    async def sources(self) -> list[str]:
        return sorted(self._store.logs)

    async def inspect(self, source: Source) -> list[Destination]:
        return [Destination(source.name, "ok", "Nothing: it exists from its first use.")]

    async def count(self, source: Source) -> int:
        replay = source.replay or Replay("")
        log = self._store.logs.get(replay.queue or source.name)
        return sum(map(len, log.ranges(replay))) if log else 0

    @asynccontextmanager
    async def parking(self, source: str) -> AsyncIterator[Parking]:
        yield MemoryParking(self._progress(source, self._joined()))

    async def broadcast(self, key: str, value: bytes | None, *, keep: bool) -> None:
        group = self._joined()
        if keep and value is None:
            group.kept.pop(key, None)
        elif keep and value is not None:
            group.kept[key] = value
        for inbox in group.listeners:
            inbox.put_nowait((key, value))
        await asyncio.sleep(0)

    async def listen(self) -> AsyncIterator[tuple[str, bytes | None]]:
        """Ends when this connection is closed."""
        group = self._joined()
        inbox = Inbox()
        for kept in [*group.kept.items(), ("", None)]:
            inbox.put_nowait(kept)
        group.listeners[inbox] = self
        try:
            while item := await inbox.get():
                yield item
        finally:
            group.listeners.pop(inbox, None)

    def _joined(self) -> Group:
        if self._group is None:
            raise BrokerError("The memory broker is not connected")
        return self._group

    def _progress(self, source: str, group: Group) -> Progress:
        """For looking, which must not create the source."""
        if source not in self._store.logs:
            return Progress(Log(source, 1))
        return self._store.progress(group, Source(source))

    def _disconnect(self, *, crashed: bool) -> None:
        while self._subscriptions:
            self._subscriptions.pop().leave(crashed=crashed)
        if self._group:
            for inbox in [inbox for inbox, owner in self._group.listeners.items() if owner is self]:
                del self._group.listeners[inbox]
                inbox.put_nowait(None)
        self._group = None


def _wall() -> float:
    try:
        return running_clock().wall()
    except RuntimeError:
        return time.time()
