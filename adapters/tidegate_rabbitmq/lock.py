"""The right to read an ordered queue. It ends with the connection, as the held messages do.

The lock is a quorum queue with a single active consumer, and a token in it that shows who that is. An
exclusive queue will not do: when its node dies, the rest of a cluster keeps it locked.
"""

import asyncio
import contextlib

from tidegate.errors import BrokerError
from tidegate_rabbitmq.copies import Outgoing
from tidegate_rabbitmq.link import Link
from tidegate_rabbitmq.message import RabbitMessage
from tidegate_rabbitmq.properties import persistent

# Long enough for a quorum queue to elect a leader.
_PATIENCE = 15.0
# Under an alarm a publish hangs, and the token is probably there anyway.
_SEND_TIMEOUT = 2.0


class Lock:
    def __init__(self, link: Link, name: str) -> None:
        self.channel = link.channel()
        """Closing it gives the lock up."""
        self._link, self._name = link, name
        self._tokens: asyncio.Queue[RabbitMessage | None] = asyncio.Queue()
        self._token: RabbitMessage | None = None

    async def acquire(self) -> bool:
        """Wait in line for a while. Unless it returns `True`, the channel is closed."""
        self.channel.receive(lambda tokens: self._tokens.put_nowait(tokens[-1]))
        self.channel.on_lost = lambda _: self._tokens.put_nowait(None)
        try:
            await self._supply()
            await self.channel.consume(self._name, 1)
            await self._receive()
        finally:
            if self._token is None:
                self.channel.close()
        return self._token is not None

    async def keep(self) -> None:
        """Trade the token for the next now and then, and raise if none comes.

        That keeps it from the consumer timeout, and shows when a cluster has chosen another owner, which it
        does without a word if it loses sight of this node. The same token would in time meet a site's
        policy with a TTL or a delivery limit, so it goes back only when there is no other.
        """
        while self._token is not None:
            await asyncio.sleep(min(_PATIENCE, self._link.options.consumer_timeout / 4))
            replaced = False
            with contextlib.suppress(BrokerError, TimeoutError):
                replaced = await asyncio.wait_for(self._supply(), _SEND_TIMEOUT)
            if replaced:
                self.channel.ack(self._token.tag)
            elif self.channel.pika.is_open:
                self.channel.pika.basic_nack(self._token.tag)
            await self._receive()
        raise BrokerError(f"RabbitMQ no longer gives this worker the lock {self._name!r}")

    async def _supply(self) -> bool:
        """Send a token unless one is ready. Returns whether one surely is."""
        if await self._link.count(self._name):
            return True
        if not self._link.blocked:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SEND_TIMEOUT):
                    await self._link.send(self._name, [Outgoing(persistent(), b"")])
                    return True
        return False

    async def _receive(self) -> None:
        self._token = None
        with contextlib.suppress(TimeoutError):
            async with self.channel.wire.timeout(_PATIENCE):
                self._token = await self._tokens.get()
