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
        self._wire: Wire | None = None
        self._idle: asyncio.TimerHandle | None = None

    async def finds_message(self, queue: str) -> bool:
        """One that is found goes back to the queue."""
        async with self._turn:
            if self._idle:
                self._idle.cancel()
            if not (self._wire and self._wire.is_open):
                self._wire = await self._connect()
            try:
                found = await _get(self._wire, queue)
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
        if self._wire and self._wire.is_open:
            self._wire.close()


async def _get(wire: Wire, queue: str) -> bool:
    found: list[object] = []
    async with Channel(wire) as channel:
        await channel.opened()
        channel.receive(found.extend)
        wire.get(channel.number, queue)
        await channel.call(channel.pika.basic_qos)
    return bool(found)
