"""Keeps a link open."""

import asyncio
import logging
import random

from tenacity import AsyncRetrying, retry_if_exception_type, wait_random_exponential

from tidegate.errors import BrokerError
from tidegate_rabbitmq.link import Link
from tidegate_rabbitmq.options import Options

log = logging.getLogger("tidegate.rabbitmq")

# Short enough to be back at full speed within seconds of the broker, and spread so that a fleet does not
# arrive at once.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_BACK_OFF = wait_random_exponential(multiplier=_FIRST_PAUSE, max=_LONGEST_PAUSE)
# A broker with a damaged queue accepts each connection, and ends it as soon as that queue is used.
_SHORT_LIFE = 1.0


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
        now, pause = asyncio.get_running_loop().time, 0.0
        while True:
            opened = now()
            log.warning("%s. Reconnecting", await asyncio.shield(self.link.lost))
            if now() - opened < _SHORT_LIFE:
                await asyncio.sleep(random.uniform(0, pause))
                pause = min(2 * pause or _FIRST_PAUSE, _LONGEST_PAUSE)
            else:
                pause = 0.0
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
