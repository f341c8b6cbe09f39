"""Asks queues for a message, on a connection that nothing else depends on.

RabbitMQ answers a get from a quorum queue that has no leader by closing the whole connection. So gets take
turns, and such a queue fails only its own.
"""

import asyncio
from collections.abc import Awaitable, Callable

from tidegate.errors import BrokerError
from tidegate_rabbitmq.channel import Channel
from tidegate_rabbitmq.wire import Wire

# Long enough for one connection to serve all the sources that start together.
_IDLE_TIME = 2.0


class Getter:
    def __init__(self, connect: Callable[[], Awaitable[Wire]]) -> None:
        self._connect = connect
        self._turn = asyncio.Lock()
        self._next: Channel | None = None
        """Opened during the turn before, which saves a round trip."""
        self._idle: asyncio.TimerHandle | None = None

    async def finds_message(self, queue: str) -> bool:
        """One that is found goes back to the queue."""
        async with self._turn:
            if self._idle:
                self._idle.cancel()
            if not (self._next and self._next.wire.is_open):
                self._next = Channel(await self._connect())
            try:
                channel, self._next = self._next, Channel(self._next.wire)
                found = await _get(channel, queue)
            except BaseException as error:
                # A late answer could close it in another queue's turn.
                self._hang_up()
                if isinstance(error, BrokerError):
                    detail = f"RabbitMQ does not say whether {queue!r} is empty. It may have no leader"
                    raise BrokerError(f"{detail}. {error}") from None
                raise
            self._idle = asyncio.get_running_loop().call_later(_IDLE_TIME, self._hang_up)
            return found

    def _hang_up(self) -> None:
        if self._next and self._next.wire.is_open:
            self._next.wire.close()


async def _get(channel: Channel, queue: str) -> bool:
    found: list[object] = []
    async with channel:
        await channel.opened()
        channel.receive(found.extend)
        channel.wire.get(channel.number, queue)
        await channel.call(channel.pika.basic_qos)
    return bool(found)
