"""Keeps a link open."""

import asyncio
import logging

from tenacity import AsyncRetrying, retry_if_exception_type, wait_random_exponential

from tidegate.errors import BrokerError
from tidegate_rabbitmq.link import Link
from tidegate_rabbitmq.options import Options

log = logging.getLogger("tidegate.rabbitmq")

# Short enough to be back at full speed within seconds of the broker, and spread so that a fleet does not
# arrive at once.
_BACK_OFF = wait_random_exponential(multiplier=0.1, max=2)


class Connector:
    def __init__(self, link: Link, group: str) -> None:
        self.link = link
        """The latest one, which may be lost."""
        self.group = group
        self._closed = False
        self._changed = asyncio.Condition()
        self._task = asyncio.create_task(self._reconnect(link.options))

    async def ready(self) -> Link:
        async with self._changed:
            await self._changed.wait_for(lambda: self._closed or not self.link.lost.done())
        if self._closed:
            raise BrokerError("The RabbitMQ adapter is closed")
        return self.link

    async def close(self) -> None:
        self._closed = True
        self._task.cancel()
        await asyncio.wait([self._task])
        await self._notify()
        await self.link.close()

    async def _reconnect(self, options: Options) -> None:
        while True:
            log.warning("%s. Reconnecting", await asyncio.shield(self.link.lost))
            self.link = await self._open(options)
            log.info("Connected to RabbitMQ at %s again", options.address)
            await self._notify()

    async def _open(self, options: Options) -> Link:
        causes: set[str] = set()

        async def attempt() -> Link:
            try:
                return await Link(options).open(self.group)
            except BrokerError as error:
                if str(error) not in causes:
                    causes.add(str(error))
                    log.warning("%s. Still trying", error)
                raise

        return await AsyncRetrying(wait=_BACK_OFF, retry=retry_if_exception_type(BrokerError))(attempt)

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()
