"""A pair of connections that live and die together.

Under a memory or disk alarm the broker stops reading from connections that publish. So one connection
only publishes, and the other carries deliveries, acks and declarations.
"""

import asyncio
import contextlib
import copy
import re
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import NamedTuple, Self

from pika import exceptions, spec

from tidegate.errors import BrokerError
from tidegate_rabbitmq.channel import NOT_FOUND, Channel, Refused
from tidegate_rabbitmq.copies import Outgoing
from tidegate_rabbitmq.getter import Getter
from tidegate_rabbitmq.options import Options
from tidegate_rabbitmq.publisher import Publisher, QueuePublishers
from tidegate_rabbitmq.wire import Wire

# The broker waits at least one heartbeat timeout after the last byte that it read. The rest is margin.
_LEASE_SHARE = 0.9
_PINGS_PER_TIMEOUT = 4
_PARALLEL_REQUESTS = 16
# Three for each connection, and more with TCP's and TLS's own.
_TRIPS_TO_OPEN = 6
_CLOSE_TIMEOUT = 2
_PROOFS, _PROOF_PAUSE = 60, 0.25


class Denied(BrokerError):
    """The broker answered, and refused a connection."""


class Away(Refused):
    """The queue exists, but is not running, as when it is a classic one whose node is down."""


class Depth(NamedTuple):
    messages: int
    """Ready ones. The broker does not say how many are held."""
    consumers: int

    @property
    def doubtful(self) -> bool:
        """RabbitMQ also says two zeros for a quorum queue that has no leader or takes over 250 ms."""
        return not (self.messages or self.consumers)


class Link:
    _consuming: Wire
    _publishing: Wire
    _getter: Getter
    _to_queues: QueuePublishers

    def __init__(self, options: Options) -> None:
        self.options = options
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Gives the reason."""
        self.suspects: list[str] = []
        """The queues on which the broker may have failed, if that is what ended the link."""
        self.reached = False
        """Whether the broker has taken a connection."""
        self.lease = 0.0
        """Monotonic time before which the broker will not give up on the consuming connection."""
        self.round_trip = 0.0
        """The least seconds that a request has taken, which tells distance from a stall."""
        self.on_lease: set[Callable[[float], None]] = set()
        self._wires: dict[Wire, asyncio.Event] = {}
        self._publishers: dict[tuple[str, bool], Publisher] = {}
        self._spare: list[Channel] = []
        self._requests = asyncio.Semaphore(_PARALLEL_REQUESTS)
        self._pinging: asyncio.Task[None] | None = None

    @property
    def blocked(self) -> bool:
        """Whether an alarm holds up publishing."""
        return self._publishing.blocked

    async def open(self, group: str) -> Self:
        began = time.monotonic()
        self._getter = Getter(lambda: self._connect(f"tidegate {group} (checking)", vital=False))
        try:
            self._consuming = await self._connect(f"tidegate {group} (consuming)")
            self.reached = True
            self._publishing = await self._connect(f"tidegate {group} (publishing)")
        except BaseException:
            self.abort("it could not be opened")
            raise
        self._to_queues = QueuePublishers(self._publishing)
        self.round_trip = (time.monotonic() - began) / _TRIPS_TO_OPEN
        self._renew(began)
        self._pinging = asyncio.create_task(self._ping(), eager_start=False)
        return self

    async def close(self) -> None:
        self._lose("it was closed")
        try:
            for wire in list(self._wires):
                if wire.is_open:
                    wire.close()
            await self._ended()
        finally:
            self.abort("it was closed")
        await self._ended()

    def abort(self, reason: str) -> None:
        self._lose(reason)
        for wire in list(self._wires):
            wire.abort(ConnectionAbortedError(reason))

    def channel(self) -> Channel:
        self._check()
        return Channel(self._consuming)

    def send(
        self, queue: str | bytes, messages: Sequence[Outgoing], *, exchange: str = "", own: bool = True
    ) -> asyncio.Future[None]:
        """Publish in the order of the calls, which for the user's messages to queues is kept by queue.

        Our `own` messages never share a channel with the user's.
        """
        self._check()
        if any(len(message.properties) > self._publishing.max_properties for message in messages):
            raise BrokerError(f"RabbitMQ takes at most {self._publishing.max_properties} bytes of headers")
        key = queue.encode() if isinstance(queue, str) else queue
        if not (own or exchange):
            return self._to_queues.choose(key).send(key, messages)
        publisher = self._publishers.get((exchange, own))
        if publisher is None or publisher.channel.error:
            self._close_idle_publishers()
            publisher = self._publishers[exchange, own] = Publisher(self._publishing, exchange, paced=not own)
        return publisher.send(key, messages)

    async def depth(self, queue: str) -> Depth | None:
        """`None` if there is no such queue."""
        try:
            async with self._borrowed() as channel:
                reply = await channel.call(channel.pika.queue_declare, queue=queue, passive=True)
        except Refused as error:
            if error.code != NOT_FOUND:
                raise
            # A queue on a node that is down is "not found" too, in other words.
            if "no queue" in str(error):
                return None
            raise Away(error.code, error.text) from None
        return Depth(reply.message_count, reply.consumer_count)

    async def sure_depth(self, queue: str) -> Depth:
        """For a zero that decides order or completion. Not for a stream, or a queue that is being read.

        A get goes through a quorum queue's log, so it cannot be wrong. If it finds a message, that goes back
        to the queue, charged with a delivery, before this returns.
        """
        taken = False
        for _ in range(_PROOFS):
            if (depth := await self.depth(queue)) is None:
                return Depth(0, 0)
            if depth.doubtful:
                found = await self._getter.finds_message(queue)
                # The message of the last round may not have been back yet.
                if not found and not taken:
                    # It has just answered, so now it also says whether a consumer holds any.
                    return await self.depth(queue) or depth
                taken = found
            elif not (taken and depth.consumers):
                return depth
            await asyncio.sleep(_PROOF_PAUSE)
        raise BrokerError(f"RabbitMQ does not say how many messages {queue!r} holds")

    async def count(self, queue: str) -> int:
        """An estimate, since a zero may be `Depth.doubtful`."""
        depth = await self.depth(queue)
        return depth.messages if depth else 0

    async def declare(self, queue: str, arguments: Mapping[str, object]) -> None:
        async with self._borrowed() as channel:
            await channel.call(
                channel.pika.queue_declare, queue=queue, durable=True, arguments=dict(arguments)
            )

    async def delete(self, queue: str) -> None:
        async with self._borrowed() as channel:
            await channel.call(channel.pika.queue_delete, queue=queue)

    def _close_idle_publishers(self) -> None:
        """When they are many, since a program may publish to more exchanges than there are channels."""
        if len(self._publishers) >= self._publishing.params.channel_max // 2:
            for key, publisher in list(self._publishers.items()):
                if publisher.idle:
                    self._publishers.pop(key).channel.close()

    @contextlib.asynccontextmanager
    async def _borrowed(self) -> AsyncIterator[Channel]:
        """A channel for one request, since a refusal closes it."""
        async with self._requests:
            self._check()
            channel = self._spare.pop() if self._spare else self.channel()
            try:
                yield channel
            except BaseException:
                channel.close()
                raise
            if not channel.error:
                self._spare.append(channel)

    async def _connect(self, name: str, *, vital: bool = True) -> Wire:
        """The link is lost when a `vital` connection ends."""
        self._check()
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[BaseException | None] = loop.create_future()
        ended = asyncio.Event()

        def opened(_: object, error: BaseException | None = None) -> None:
            if not outcome.done():
                outcome.set_result(error)

        def closed(_: object, error: BaseException) -> None:
            ended.set()
            self._wires.pop(wire, None)
            if vital and not self.lost.done():
                self.suspects = _suspects(error, wire)
                self.abort(_explain_loss(error, wire))

        parameters = copy.copy(self.options.parameters)
        parameters.client_properties = {"connection_name": name, **(parameters.client_properties or {})}
        wire = Wire(parameters, opened, closed)
        self._wires[wire] = ended
        try:
            error = await outcome
        except asyncio.CancelledError:
            self._wires.pop(wire, None)
            wire.abort(ConnectionAbortedError("it is no longer wanted"))
            raise
        if error:
            self._wires.pop(wire, None)
            kind = BrokerError if _closing_code(error) in {None, spec.CONNECTION_FORCED} else Denied
            raise kind(f"Cannot connect to RabbitMQ at {self.options.address}: {_explain(error)}")
        return wire

    async def _ping(self) -> None:
        """A reply proves that the broker read from this connection after the request was sent."""
        timeout = self.options.heartbeat
        try:
            channel = self.channel()
            while True:
                await asyncio.sleep(timeout / _PINGS_PER_TIMEOUT)
                began = time.monotonic()
                reply = asyncio.create_task(channel.call(channel.pika.basic_qos), eager_start=False)
                try:
                    while not reply.done():
                        received = self._consuming.bytes_received
                        # In steps, so that a stall of our own loop uses up only one.
                        for _ in range(_PINGS_PER_TIMEOUT):
                            if not reply.done():
                                await asyncio.wait([reply], timeout=timeout / _PINGS_PER_TIMEOUT)
                        if received == self._consuming.bytes_received:
                            raise BrokerError(f"no answer for {timeout} s")
                    reply.result()
                finally:
                    if not reply.cancel():
                        reply.exception()
                self.round_trip = min(self.round_trip, time.monotonic() - began)
                self._consuming.heard_up_to = began
                self._renew(began)
        except BrokerError as error:
            self.abort(str(error))

    def _renew(self, proven: float) -> None:
        self.lease = proven + self.options.heartbeat * _LEASE_SHARE
        for listener in self.on_lease:
            listener(self.lease)

    def _lose(self, reason: str) -> None:
        if not self.lost.done():
            self.lost.set_result(f"The connection to RabbitMQ at {self.options.address} ended: {reason}")
        if self._pinging:
            self._pinging.cancel()

    def _check(self) -> None:
        if self.lost.done():
            raise BrokerError(self.lost.result())

    async def _ended(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT):
                for ended in list(self._wires.values()):
                    await ended.wait()


def _suspects(error: BaseException, wire: Wire) -> list[str]:
    """The queue that the broker names, or else each one that it had yet to answer for."""
    if _closing_code(error) != spec.INTERNAL_ERROR:
        return []
    return re.findall(r"queue '(.+?)' in vhost", _explain(error)) or list(wire.asked)


def _explain_loss(error: BaseException, wire: Wire) -> str:
    """When a request crashes its channel, the broker ends the connection and names no queue or cause."""
    reason = _explain(error)
    if reason != "INTERNAL_ERROR":
        return reason
    queues = " or ".join(map(repr, dict.fromkeys(wire.asked)))
    return f"{reason}{queues and f', during a request for {queues}'}. The broker's log has the cause"


def _closing_code(error: BaseException) -> int | None:
    """If it was the broker that closed the connection."""
    cause = _cause(error)
    return cause.reply_code if isinstance(cause, exceptions.ConnectionClosedByBroker) else None


def _cause(error: BaseException) -> BaseException:
    """pika wraps it in up to four layers."""
    if isinstance(error, exceptions.ConnectionClosedByBroker):
        return error
    inner = [
        error.__cause__,
        getattr(error, "exception", None),
        *getattr(error, "exceptions", ()),
        *error.args,
    ]
    return next((_cause(each) for each in inner if isinstance(each, BaseException)), error)


def _explain(error: BaseException) -> str:
    error = _cause(error)
    if isinstance(error, exceptions.ConnectionClosedByBroker):
        if "ACCESS_REFUSED" in error.reply_text:
            return "the user name or password was refused"
        return re.sub(r"^[A-Z_]+ - ", "", error.reply_text)
    if isinstance(error, OSError):
        return str(error) or type(error).__name__
    # pika aborts the opening itself when its time is up.
    if "Timeout" in type(error).__name__ or isinstance(error, exceptions.ConnectionOpenAborted):
        return "no answer in time"
    if isinstance(error, exceptions.StreamLostError):
        return "the other end closed the connection"
    return type(error).__name__
