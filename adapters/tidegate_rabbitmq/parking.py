"""One pass over a parking queue.

A queue can only be read by taking its messages. A pass takes them all, acks only those that it removes, and
gives the rest back by closing its channels. That shuffles a quorum queue, so they are sorted by the time of
parking, in a temporary database that also keeps them out of memory.
"""

import asyncio
import contextlib
import math
import sqlite3
from collections.abc import AsyncIterator, Sequence

from tidegate.broker import Parked
from tidegate.errors import BrokerError
from tidegate_rabbitmq.channel import Channel, ignore, together
from tidegate_rabbitmq.consumer import MAX_PREFETCH
from tidegate_rabbitmq.copies import PARKED_AT, unwrap, wrap
from tidegate_rabbitmq.link import Link
from tidegate_rabbitmq.message import RabbitMessage
from tidegate_rabbitmq.topology import Topology, send

# An ack costs the broker a walk through the channel's held messages, so no channel holds many more.
_PER_CHANNEL = 2000
_FIRST_CHANNEL = 64
_BYTES_PER_CHANNEL = 32 << 20
_MAX_CHANNELS = 1000
_TURN_TIMEOUT = 15
_SILENCE = 5
_ROWS_AT_ONCE = 200


class RabbitParking:
    def __init__(self, link: Link, topology: Topology) -> None:
        self._link, self._topology = link, topology
        self._queue = topology.parked.name
        self._channels: list[Channel] = []
        self._removed: set[Channel] = set()
        self._bytes = 0
        # The empty name makes a private file that is gone with the process.
        self._rows = sqlite3.connect("")
        self._rows.execute("CREATE TABLE parked (at, channel, tag, id, route, encoded, body)")
        self._rows.execute("CREATE INDEX by_time ON parked (at)")
        self._rows.execute("CREATE INDEX by_id ON parked (id)")

    async def load(self) -> None:
        count = left = await self._wait_for_turn()
        step = _FIRST_CHANNEL
        while left > 0 and (taken := await self._take(min(step, left))):
            left -= taken
            fits = _BYTES_PER_CHANNEL * (count - left) // (self._bytes + 1)
            step = min(max(min(_PER_CHANNEL, fits), count // _MAX_CHANNELS + 1), MAX_PREFETCH)
        if left > 0:
            raise BrokerError(f"Something else took messages from {self._queue!r} meanwhile. Try again")

    async def __aiter__(self) -> AsyncIterator[Parked]:
        rows = self._rows.execute("SELECT at, id, route, encoded, body FROM parked ORDER BY at, rowid")
        for number, (at, name, route, encoded, body) in enumerate(rows):
            message = RabbitMessage(0, False, route)
            message.queue, message.encoded, message.body = self._topology.source.name, encoded, body
            unwrap(message)
            yield Parked(name, at, message)
            if not number % _ROWS_AT_ONCE:
                await asyncio.sleep(0)

    async def redrive(self, parked: Sequence[Parked]) -> None:
        self._check()
        copies = [wrap(each.message, None) for each in parked if isinstance(each.message, RabbitMessage)]
        if copies:
            await send(self._link, self._topology.retry, copies)
        await self.purge(parked)

    async def purge(self, parked: Sequence[Parked]) -> None:
        self._check()
        used = set()
        for each in parked:
            find = "SELECT rowid, channel, tag FROM parked WHERE id = ? AND tag > 0 LIMIT 1"
            if found := self._rows.execute(find, (each.id,)).fetchone():
                row, index, tag = found
                self._rows.execute("UPDATE parked SET tag = 0 WHERE rowid = ?", (row,))
                self._channels[index].ack(0, [tag])
                used.add(self._channels[index])
        self._removed |= used
        await together(channel.call(channel.pika.basic_qos) for channel in used)

    async def close(self) -> None:
        try:
            with contextlib.suppress(BrokerError, TimeoutError):
                async with asyncio.timeout(_TURN_TIMEOUT):
                    await self._let_go()
        finally:
            for channel in self._channels:
                channel.close()
            self._rows.close()

    async def _let_go(self) -> None:
        # A channel holds acks back while the queue is behind. A new consumer is answered only when the
        # queue has caught up, and the channel has sent them by its next reply.
        await together(channel.consume(self._queue, 1) for channel in self._removed)
        await together(channel.call(channel.pika.basic_qos) for channel in self._removed)
        for channel in self._channels:
            channel.close()
        for channel in self._channels:
            await channel.closed()

    async def _wait_for_turn(self) -> int:
        """Another pass would hide what it holds."""
        for _ in range(_TURN_TIMEOUT * 10):
            depth = await self._link.sure_depth(self._queue)
            if not depth.consumers:
                return depth.messages
            await asyncio.sleep(0.1)
        raise BrokerError(f"Something else is reading {self._queue!r}. Try again when it has finished")

    async def _take(self, count: int) -> int:
        index, taken = len(self._channels), 0
        channel = self._link.channel()
        self._channels.append(channel)
        arrived = asyncio.Event()

        def keep(messages: list[RabbitMessage]) -> None:
            nonlocal taken
            self._rows.executemany(
                "INSERT INTO parked VALUES (?,?,?,?,?,?,?)", [self._row(index, each) for each in messages]
            )
            taken += len(messages)
            arrived.set()

        channel.receive(keep)
        await channel.consume(self._queue, count)
        with contextlib.suppress(TimeoutError):
            while taken < count:
                arrived.clear()
                async with channel.wire.timeout(_SILENCE):
                    await arrived.wait()
        self._check()
        channel.receive(ignore)
        return taken

    def _row(self, channel: int, message: RabbitMessage) -> tuple[object, ...]:
        stored = message.route, message.encoded, message.body
        self._bytes += message.size
        try:
            at = float(unwrap(message, with_history=False).get(PARKED_AT, 0))
        except ValueError, TypeError:
            at = 0.0
        return at if math.isfinite(at) else 0.0, channel, message.tag, message.fingerprint(), *stored

    def _check(self) -> None:
        for channel in self._channels:
            if channel.error:
                raise channel.error
