"""One pass over a parking queue.

A queue can only be read by taking its messages. A pass takes them all, acks only those that it removes, and
gives the rest back by closing its channels. That shuffles a quorum queue, so they are sorted by the time of
parking, in a temporary database that also keeps them out of memory.

Each pass counts as a delivery, and a policy's delivery limit wins over the queue's own lack of one. So a pass
replaces the messages that are halfway to such a limit with copies.
"""

import asyncio
import contextlib
import itertools
import logging
import math
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Sequence

from tidegate.broker import Parked
from tidegate.errors import BrokerError
from tidegate_rabbitmq.channel import Channel, ignore, together
from tidegate_rabbitmq.consumer import MAX_PREFETCH
from tidegate_rabbitmq.copies import PARKED_AT, PROBE, unwrap, wrap
from tidegate_rabbitmq.link import Link
from tidegate_rabbitmq.message import RabbitMessage
from tidegate_rabbitmq.publisher import Unroutable
from tidegate_rabbitmq.topology import Topology, send

log = logging.getLogger("tidegate.rabbitmq")

# An ack costs the broker a walk through the channel's held messages, so no channel holds many more.
_PER_CHANNEL = 2000
_FIRST_CHANNEL = 64
_BYTES_PER_CHANNEL = 32 << 20
_MAX_CHANNELS = 1000
_TURN_TIMEOUT = 15
_SILENCE = 5
_POLL = 0.1
_ROWS_AT_ONCE = 200
_RENEWAL_BYTES = 1 << 20


class RabbitParking:
    def __init__(self, link: Link, topology: Topology) -> None:
        self._link, self._topology = link, topology
        self._queue = topology.parked.name
        self._channels: list[Channel] = []
        self._removed: set[Channel] = set()
        self._bytes = 0
        # The empty name makes a private file that is gone with the process.
        self._rows = sqlite3.connect("")
        self._rows.execute("CREATE TABLE parked (at, channel, tag, id, worn, route, encoded, body)")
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
        for number, (at, name, *stored) in enumerate(rows):
            yield Parked(name, at, self._message(*stored))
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
            try:
                await self._renew()
            except BrokerError as error:
                log.warning(
                    "Cannot renew the messages of %r, so if a policy gives it a delivery limit, "
                    "further looks can delete them: %s",
                    self._queue,
                    error,
                )
            with contextlib.suppress(BrokerError, TimeoutError):
                async with asyncio.timeout(_TURN_TIMEOUT):
                    await self._let_go()
        finally:
            for channel in self._channels:
                channel.close()
            self._rows.close()

    async def _renew(self) -> None:
        """Replace the worn messages that remain. Each copy keeps its id and its time of parking."""
        find = "SELECT at, id, channel, tag, route, encoded, body FROM parked WHERE worn AND tag > 0"
        rows = self._rows.execute(find)
        while True:
            copies, originals, size = [], [], 0
            for at, name, index, tag, route, encoded, body in itertools.islice(rows, _ROWS_AT_ONCE):
                message = self._message(route, encoded, body)
                copies.append(wrap(message, message.history, mark=name, parked_at=at))
                originals.append((self._channels[index], tag))
                if (size := size + message.size) > _RENEWAL_BYTES:
                    break
            if not copies:
                return
            self._check()
            # Only a connection that publishes hears of an alarm, and a copy sent into one may yet be stored.
            with contextlib.suppress(Unroutable):
                await self._unless_alarm(self._link.send("", [PROBE]))
            await self._unless_alarm(send(self._link, self._topology.parked, copies))
            for channel, tag in originals:
                channel.ack(0, [tag])
                self._removed.add(channel)

    async def _unless_alarm(self, publishing: Awaitable[object]) -> None:
        """With no timeout, since copies that are given up on a narrow link would still arrive."""
        sent = asyncio.ensure_future(publishing)
        try:
            while not sent.done():
                if self._link.blocked:
                    raise BrokerError("RabbitMQ has a memory or disk alarm")
                await asyncio.wait([sent], timeout=_POLL)
            sent.result()
        finally:
            sent.cancel()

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
                "INSERT INTO parked VALUES (?,?,?,?,?,?,?,?)", [self._row(index, each) for each in messages]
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
        if message.redelivered:
            message.count_deliveries()
        worn = self._link.options.at_risk(message.deliveries)
        try:
            at = float(unwrap(message, with_history=False).get(PARKED_AT, 0))
        except ValueError, TypeError:
            at = 0.0
        return at if math.isfinite(at) else 0.0, channel, message.tag, message.fingerprint(), worn, *stored

    def _message(self, route: bytes, encoded: bytes, body: bytes) -> RabbitMessage:
        message = RabbitMessage(0, False, route)
        message.queue, message.encoded, message.body = self._topology.source.name, encoded, body
        unwrap(message)
        return message

    def _check(self) -> None:
        for channel in self._channels:
            if channel.error:
                raise channel.error
