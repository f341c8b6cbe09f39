"""Mandatory, confirmed and pipelined publishing to one exchange."""

import asyncio
import math
import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pika.spec import Basic

from tidegate.errors import BrokerError
from tidegate_rabbitmq.channel import ACCESS_REFUSED, Channel, Refused, Unanswered
from tidegate_rabbitmq.copies import Outgoing
from tidegate_rabbitmq.message import RabbitMessage
from tidegate_rabbitmq.wire import Wire

# This many queues can await confirms at once before a stalled one may hold up another.
_QUEUE_CHANNELS = 16
# RabbitMQ stops reading a whole connection once one channel is 400 messages behind. A channel reports its
# progress in steps of 200, and not at all while a quorum queue owes it 32 confirms. So only 200 are sure to
# fit, counted from when it was last seen to have caught up.
_SURE_CREDIT, _CAUGHT_UP = 200, 16
# A confirm is late after the first, and lost after the second as well. Together they outlast an election.
_LATE, _LOST = 5.0, 25.0
# Requests in a row that time out, which outlasts a channel's wait for a queue that has no leader.
_MAX_UNANSWERED = 3
# A link that carries this much during one of them is narrow, not stopped.
_MOVING_BYTES = 64 << 10


class Unroutable(BrokerError):
    """No queue took the message."""


@dataclass(slots=True)
class _Batch:
    key: bytes
    route: bytes
    unconfirmed: int
    done: asyncio.Future[None]

    def fail(self, error: BrokerError) -> None:
        if not self.done.done():
            self.done.set_exception(error)


class Publisher:
    """Has a channel of its own, since one refused message closes it and fails all that are in flight.

    One that is `paced` keeps back what would let a stalled queue stop the connection's other channels.
    """

    def __init__(self, wire: Wire, exchange: str, *, paced: bool) -> None:
        self.busy: dict[bytes, _Batch] = {}
        """The last batch of each routing key that awaits a confirm, even if its caller has given up."""
        self.moved_at = 0.0
        """When it last had a confirm, or began to wait for one."""
        self._exchange = exchange
        self._prefix = bytes([len(exchange.encode())]) + exchange.encode()
        self._serial = 0
        self._pending: OrderedDict[int, _Batch] = OrderedDict()
        self._unsent: deque[tuple[_Batch, Sequence[Outgoing]]] = deque()
        self._paced = paced
        self._credit = _SURE_CREDIT if paced else math.inf
        self._last_allowed: float = 0
        """The serial number at which sending stops."""
        self.channel = Channel(wire)
        self.channel.on_lost = self._fail
        self.channel.receive(self._on_returns)
        self._opening = asyncio.create_task(self._open(), eager_start=False)
        self._watching: asyncio.Task[None] | None = None

    @property
    def idle(self) -> bool:
        return not (self._pending or self._unsent)

    def send(self, routing_key: bytes, messages: Sequence[Outgoing]) -> asyncio.Future[None]:
        """Done when all are confirmed and none was returned. One that fails may still have been stored."""
        route = self._prefix + bytes([len(routing_key)]) + routing_key
        batch = _Batch(routing_key, route, len(messages), asyncio.get_running_loop().create_future())
        if not self.busy:
            self.moved_at = time.monotonic()
        self.busy[routing_key] = batch
        self._unsent.append((batch, messages))
        self._write()
        if self._watching is None:
            self._watching = asyncio.create_task(self._watch(), eager_start=False)
        return batch.done

    def _write(self) -> None:
        while self._unsent and self._serial < self._last_allowed:
            batch, messages = self._unsent.popleft()
            for _ in messages:
                self._serial += 1
                self._pending[self._serial] = batch
            self.channel.wire.publish(self.channel.number, batch.route, messages)

    def _renew_credit(self) -> None:
        self._last_allowed = self._serial - len(self._pending) + self._credit
        self._write()

    async def _open(self) -> None:
        try:
            await self.channel.opened()
        except BrokerError:
            return
        self.channel.pika.confirm_delivery(self._on_confirm)
        self._renew_credit()

    async def _watch(self) -> None:
        """Give the channel up when a confirm does not come.

        What a quorum queue's leader takes while it is cut off from the cluster is discarded afterwards. The
        broker's channel may never learn of that, and the queue then ignores all of its later messages too.
        """
        while not (self.idle or self.channel.error):
            sent = self._serial
            await asyncio.sleep(_LATE)
            if self._overdue(sent) and await self._read_by_broker():
                await asyncio.sleep(_LOST)
                if batch := self._overdue(sent):
                    self.channel.close()
                    late = f"a message for {self._target(batch.route)} within {_LATE + _LOST:g} s"
                    self._fail(BrokerError(f"RabbitMQ did not confirm {late}"))
        self._watching = None

    def _overdue(self, sent: int) -> _Batch | None:
        """The oldest that awaits a confirm, if it is among the first `sent`."""
        oldest = next(iter(self._pending), 0)
        return self._pending.get(oldest) if oldest <= sent else None

    async def _read_by_broker(self) -> bool:
        """Wait until all that was sent has reached the broker's channel, which an alarm or the link delays.

        A channel that is far enough behind stops the whole connection. Only ending that gets rid of it.
        """
        wire, unanswered = self.channel.wire, 0
        while unanswered < _MAX_UNANSWERED:
            taken, confirms = wire.bytes_taken, wire.confirms
            try:
                await self.channel.call(self.channel.pika.basic_qos)
            except Unanswered:
                # Buffers on the way can hold minutes' worth, and then only confirms show that it moves.
                moving = wire.confirms > confirms or wire.bytes_taken - taken > _MOVING_BYTES
                unanswered = 0 if moving or self._paced or wire.blocked else unanswered + 1
            except BrokerError:
                return False
            else:
                return True
        wire.abort(ConnectionAbortedError("the broker has stopped reading it, and reports no alarm"))
        return False

    def _on_confirm(self, frame: Any) -> None:
        method, pending = frame.method, self._pending
        self.channel.wire.confirms += 1
        self.moved_at = time.monotonic()
        batches = []
        if method.multiple:
            while pending and next(iter(pending)) <= method.delivery_tag:
                batches.append(pending.popitem(last=False)[1])
        elif method.delivery_tag in pending:
            batches.append(pending.pop(method.delivery_tag))
        refused = isinstance(method, Basic.Nack)
        for batch in batches:
            batch.unconfirmed -= 1
            if not batch.unconfirmed and self.busy.get(batch.key) is batch:
                del self.busy[batch.key]
            if refused:
                batch.fail(BrokerError(f"RabbitMQ rejected a message for {self._target(batch.route)}"))
            elif not batch.unconfirmed and not batch.done.done():
                batch.done.set_result(None)
        if len(pending) < _CAUGHT_UP:
            self._renew_credit()

    def _on_returns(self, returned: list[RabbitMessage]) -> None:
        # A return comes before its confirm but has no serial number, so all that share its route fail.
        routes = {message.route for message in returned}
        for serial, batch in list(self._pending.items()):
            if batch.route in routes:
                del self._pending[serial]
                if self.busy.get(batch.key) is batch:
                    del self.busy[batch.key]
                problem = "routes the message to no queue" if self._exchange else "does not exist"
                batch.fail(Unroutable(f"On RabbitMQ, {self._target(batch.route)} {problem}"))

    def _fail(self, error: BrokerError) -> None:
        if self._watching:
            self._watching.cancel()
        if isinstance(error, Refused) and error.code == ACCESS_REFUSED:
            # The broker's own text may quote the routing key.
            exchange = self._exchange or "amq.default"
            error = BrokerError(f"The RabbitMQ user may not publish this to the exchange {exchange!r}")
        while self._pending:
            self._pending.popitem()[1].fail(error)
        while self._unsent:
            self._unsent.popleft()[0].fail(error)

    def _target(self, route: bytes) -> str:
        return f"the exchange {self._exchange!r}" if self._exchange else f"the queue {route[2:].decode()!r}"


class QueuePublishers:
    """Channels for the default exchange, each lent to one queue until its messages are confirmed.

    A channel stops for up to a minute at its first message for a quorum queue that has no leader.
    """

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        # A broker may allow few channels, and each exchange needs one too.
        self._most = max(min(_QUEUE_CHANNELS, wire.params.channel_max // 4), 1)
        self._pool: list[Publisher] = []

    def choose(self, queue: bytes) -> Publisher:
        pool = self._pool = [each for each in self._pool if not each.channel.error]
        idle = None
        for each in pool:
            if queue in each.busy:
                return each
            if not (idle or each.busy):
                idle = each
        if idle is None and len(pool) < self._most:
            pool.append(idle := Publisher(self._wire, "", paced=True))
        return idle or max(pool, key=lambda each: each.moved_at)
