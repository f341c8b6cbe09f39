"""Fetching for all of a process's sources, with two requests in flight to each broker.

The *tail* is a long poll for the partitions that have nothing more to read. It uses a fetch session, so
its cost does not depend on their number. The *quick* one takes those that are behind, and those that the
long poll now in flight lacks. So an idle partition never holds up a busy one.
"""

import asyncio
import time
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from tidegate_kafka.cluster import Cluster
from tidegate_kafka.connections import Channel
from tidegate_kafka.options import Address
from tidegate_kafka.protocol import KafkaError, Partition
from tidegate_kafka.records import RESPONSE_BYTES, Chunk, fetch_request, to_chunk
from tidegate_kafka.tasks import BACK_OFF, Tasks

# A record ends the wait at once. The longer one follows a poll that brought none.
_TAIL_WAIT, _IDLE_WAIT = 0.5, 2.0
# The longest that a partition which is behind waits for one which is not.
_QUICK_WAIT = 0.01
# Enough to fill a response. Naming more would only cost time.
_BEHIND_BYTES = 2 * RESPONSE_BYTES
_NEW_SESSION = 0, 0
# Fetches are reported once they have failed for longer than it takes to replace a dead leader.
_PATIENCE = 20.0

Wanted = dict[Partition, tuple[int, int]]


class Cursor(Protocol):
    partition: Partition
    next: int
    """The offset to fetch."""
    end: int
    size: int
    """The most bytes to fetch at once."""

    def wants(self) -> bool: ...

    def received(self, chunk: Chunk) -> None: ...

    def refused(self, code: int) -> None: ...


class Fetcher:
    def __init__(self, cluster: Cluster, group: str) -> None:
        self._cluster = cluster
        self._channels = f"tail of {group}", f"quick of {group}"
        self._cursors: dict[Partition, Cursor] = {}
        self._nodes: dict[Address, _Node] = {}
        self._tasks = Tasks()
        cluster.listeners.append(self._route)

    def add(self, cursors: list[Cursor]) -> None:
        self._cursors |= {cursor.partition: cursor for cursor in cursors}
        self._route()

    def remove(self, cursors: list[Cursor]) -> None:
        for cursor in cursors:
            del self._cursors[cursor.partition]
        self._route()

    def wake(self) -> None:
        """A cursor may want more."""
        for node in self._nodes.values():
            node.wake()

    def fault(self, partitions: Iterable[Partition]) -> str | None:
        """Why one of these cannot be fetched from a cluster that answers. No refusal would show it."""
        cluster = self._cluster
        for partition in partitions:
            if cluster.fault or partition.topic not in cluster.topics:
                continue
            if (address := cluster.find_leader(partition)) is None:
                return f"Cannot read {partition}: it has no leader. Start a broker that has a replica of it"
            if (node := self._nodes.get(address)) and node.faults:
                return f"Cannot read {partition}: fetches keep failing. {next(iter(node.faults.values()))}"
        return None

    async def close(self) -> None:
        self._cluster.listeners.remove(self._route)
        await self._tasks.stop()
        for channel in self._channels:
            self._cluster.release(channel)

    def _route(self) -> None:
        for node in self._nodes.values():
            node.cursors = {}
        for partition, cursor in self._cursors.items():
            if (address := self._cluster.find_leader(partition)) is None:
                self._cluster.doubt()
                continue
            if address not in self._nodes:
                node = self._nodes[address] = _Node(self._cluster, address, *self._channels)
                self._tasks.repeat(node.poll_tail)
                self._tasks.repeat(node.poll_quick)
            self._nodes[address].cursors[partition] = cursor
        self.wake()


class _Node:
    def __init__(self, cluster: Cluster, address: Address, tail: Channel, quick: Channel) -> None:
        self.cursors: dict[Partition, Cursor] = {}
        """Those served longest ago come first, since a full response leaves out the last."""
        self.faults: dict[Channel, str] = {}
        self._failing_since: dict[Channel, float] = {}
        self._cluster = cluster
        self._address = address
        self._tail, self._quick = tail, quick
        self._session = _NEW_SESSION
        self._in_session: Wanted = {}
        self._tailing: Wanted = {}
        self._tail_wake = asyncio.Event()
        self._quick_wake = asyncio.Event()

    def wake(self) -> None:
        self._tail_wake.set()
        self._quick_wake.set()

    async def poll_tail(self) -> None:
        self._tail_wake.clear()
        wanted = {
            partition: (cursor.next, cursor.size)
            for partition, cursor in self.cursors.items()
            if cursor.next >= cursor.end and cursor.wants()
        }
        if not wanted:
            self._clear(self._tail)
            await self._tail_wake.wait()
            return
        (session, epoch), known = self._session, self._in_session
        changed = [each for each in wanted.items() if known.get(each[0]) != each[1]]
        wait = _TAIL_WAIT if changed else _IDLE_WAIT
        request = fetch_request(self._cluster, changed, wait, self._session, known.keys() - wanted.keys())
        self._session, self._in_session, self._tailing = _NEW_SESSION, {}, wanted
        try:
            reply = await self._send(self._tail, request)
        finally:
            self._tailing = {}
        if reply.error_code:
            await asyncio.sleep(BACK_OFF)
            return
        # A throttled reply names no session, though it lives on. A broker with no room for one names none.
        if reply.session_id and session in {0, reply.session_id}:
            self._session, self._in_session = (reply.session_id, epoch % (2**31 - 1) + 1), wanted
        await self._hand_out(reply, wanted)

    async def poll_quick(self) -> None:
        self._quick_wake.clear()
        tailing = self._tailing
        uncovered = [
            cursor
            for partition, cursor in self.cursors.items()
            if (cursor.next < cursor.end or tailing.get(partition, (-1,))[0] != cursor.next)
            and cursor.wants()
        ]
        behind = _enough(each for each in uncovered if each.next < each.end)
        # With no long poll in flight, the next one is about to take those that are not behind.
        idle = [each for each in uncovered if each.next >= each.end] if tailing else []
        if not (wanted := {cursor.partition: (cursor.next, cursor.size) for cursor in [*idle, *behind]}):
            self._clear(self._quick)
            await self._quick_wake.wait()
            return
        reply = await self._send(self._quick, fetch_request(self._cluster, wanted.items(), _QUICK_WAIT))
        await self._hand_out(reply, wanted)

    async def _send(self, channel: Channel, request: Any) -> Any:
        timeout = _IDLE_WAIT + self._cluster.options.request_timeout
        try:
            reply = await self._cluster.send(self._address, channel, request, timeout)
        except KafkaError as error:
            self._cluster.doubt()
            self._failed(channel, error)
            raise
        self._clear(channel)
        return reply

    def _failed(self, channel: Channel, error: KafkaError) -> None:
        now = time.monotonic()
        if self._cluster.fault:
            self._clear(channel)
        elif now - self._failing_since.setdefault(channel, now) > _PATIENCE and channel not in self.faults:
            self.faults[channel] = str(error)
            self._cluster.announce()

    def _clear(self, channel: Channel) -> None:
        self._failing_since.pop(channel, None)
        if self.faults.pop(channel, None):
            self._cluster.announce()

    async def _hand_out(self, reply: Any, wanted: Wanted) -> None:
        for topic, answers in reply.topics:
            for answer in answers:
                partition = Partition(topic, answer[0])
                cursor = self.cursors.get(partition)
                # The other request may have come first.
                if cursor is None or partition not in wanted or cursor.next != wanted[partition][0]:
                    continue
                if answer[1]:
                    self._cluster.doubt()
                    cursor.refused(answer[1])
                    continue
                chunk = to_chunk(self._cluster, cursor.next, answer)
                if chunk.stop > chunk.start:
                    self.cursors[partition] = self.cursors.pop(partition)
                cursor.received(chunk)
        self.wake()
        if reply.throttle_time_ms:
            await self._cluster.obey_quota(self._address, "fetches", reply.throttle_time_ms)


def _enough(behind: Iterable[Cursor]) -> Iterator[Cursor]:
    room = _BEHIND_BYTES
    for cursor in behind:
        yield cursor
        if (room := room - cursor.size) <= 0:
            return
