"""A channel with awaitable requests, whose failures are `BrokerError`s."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Self

from pika.exceptions import AMQPError, ChannelClosedByBroker, ConnectionClosedByBroker

from tidegate.errors import BrokerError
from tidegate_rabbitmq.message import RabbitMessage
from tidegate_rabbitmq.wire import TAG_LENGTH, Wire

ACCESS_REFUSED, NOT_FOUND, PRECONDITION_FAILED = 403, 404, 406

# Twice what a quorum queue may take to elect a leader on a struggling cluster.
_REQUEST_TIMEOUT = 30


class Refused(BrokerError):
    """The broker closed the channel."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(f"RabbitMQ refused: {text}")
        self.code, self.text = code, text


class Unanswered(BrokerError):
    """A request timed out."""


def ignore(*_: object) -> None:
    pass


async def together[T](calls: Iterable[Awaitable[T]]) -> list[T]:
    """Their round trips overlap. The first failure cancels the rest."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class Channel:
    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.error: BrokerError | None = None
        """Why it is closed."""
        self.on_lost: Callable[[BrokerError], None] = ignore
        """Called when the broker closes it or cancels its consumer, or the connection ends."""
        self._replies: set[asyncio.Future[Any]] = set()
        self._tags = itertools.count()
        self._consumed = ""
        self._gone = asyncio.Event()
        self._opened = asyncio.Event()
        try:
            self.pika = wire.channel(on_open_callback=self._on_open)
        except AMQPError:
            problem = "has no free channel" if wire.is_open else "is closed"
            raise BrokerError(f"The connection to RabbitMQ {problem}") from None
        self.number: int = self.pika.channel_number
        self.pika.add_on_close_callback(self._on_close)
        self.pika.add_on_cancel_callback(self._on_cancel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self.close()

    async def opened(self) -> None:
        await self._opened.wait()
        if self.error:
            raise self.error

    async def call(self, method: Callable[..., object], *arguments: Any, **options: Any) -> Any:
        """Call a method of `self.pika`, and return the broker's reply. Safe to cancel.

        Pass a `queue` by keyword, so that a failure can name it.
        """
        reply: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

        def answer(frame: Any) -> None:
            if not reply.done():
                reply.set_result(frame.method)

        if queue := options.get("queue"):
            self.wire.asked.append(queue)
        try:
            async with self.wire.timeout(_REQUEST_TIMEOUT):
                await self.opened()
                self._replies.add(reply)
                method(*arguments, callback=answer, **options)
                return await reply
        except TimeoutError:
            request = f" a request for {queue!r}" if queue else ""
            raise Unanswered(f"RabbitMQ did not answer{request} within {_REQUEST_TIMEOUT} s") from None
        except AMQPError as error:
            raise BrokerError(f"The request to RabbitMQ failed: {type(error).__name__}") from None
        finally:
            self._replies.discard(reply)
            if queue:
                self.wire.asked.remove(queue)

    def receive(self, receiver: Callable[[list[RabbitMessage]], None]) -> None:
        self.wire.receivers[self.number] = receiver

    async def consume(self, queue: str, prefetch: int, **options: Any) -> str:
        tag = f"{next(self._tags):0{TAG_LENGTH}x}"
        self._consumed = queue
        await self.call(self.pika.basic_qos, prefetch_count=prefetch)
        await self.call(
            self.pika.basic_consume, queue=queue, on_message_callback=ignore, consumer_tag=tag, **options
        )
        return tag

    def ack(self, up_to: int, singles: list[int] | tuple[()] = ()) -> None:
        if not self.error and self.pika.is_open:
            self.wire.ack(self.number, up_to, singles)

    def close(self) -> None:
        """Start closing, which gives back whatever is not acked."""
        self.on_lost = ignore
        self._fail(BrokerError("The channel to RabbitMQ is closed"))
        if self.pika.is_open:
            self.wire.close_channel(self.pika)

    async def closed(self) -> None:
        await self._gone.wait()

    def _on_open(self, _: object) -> None:
        self._opened.set()
        if self.error:
            with contextlib.suppress(AMQPError):
                self.wire.close_channel(self.pika)

    def _on_cancel(self, _: object) -> None:
        cancelled = f"RabbitMQ cancelled a consumer of {self._consumed!r}"
        self.on_lost(BrokerError(f"{cancelled}, as it does when the queue is deleted"))

    def _on_close(self, _: object, reason: Exception) -> None:
        self._gone.set()
        if isinstance(reason, ChannelClosedByBroker):
            self._fail(Refused(reason.reply_code, reason.reply_text))
        elif isinstance(reason, ConnectionClosedByBroker):
            self._fail(BrokerError(f"RabbitMQ closed the connection: {reason.reply_text}"))
        else:
            self._fail(BrokerError("The connection to RabbitMQ was lost"))

    def _fail(self, error: BrokerError) -> None:
        if self.error:
            return
        self.error = error
        self._opened.set()
        self.wire.receivers.pop(self.number, None)
        for reply in self._replies:
            if not reply.done():
                reply.set_exception(error)
        self.on_lost(error)
