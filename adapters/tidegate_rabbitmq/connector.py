"""Keeps a link open."""

import asyncio
import logging
import math
import time

from tenacity import AsyncRetrying, retry_if_not_result, wait_random_exponential

from tidegate.errors import BrokerError
from tidegate.stalls import LONGEST_WAIT, Stalls
from tidegate_rabbitmq.link import Denied, Link
from tidegate_rabbitmq.options import Options

log = logging.getLogger("tidegate.rabbitmq")

# Short enough to be back at full speed within seconds of the broker, and spread so that a fleet does not
# arrive at once.
_BACK_OFF = wait_random_exponential(multiplier=0.1, max=2)
# A broker with a damaged queue accepts each connection, and ends it as soon as that queue is used.
_SHORT_LIFE = 1.0
# Longer than an opening takes to time out, so that there is a second. Commands wait this long too.
_START_PATIENCE, _START_PAUSE = 15.0, 0.5


async def first_link(options: Options, group: str) -> Link:
    """Fails at once, unless the broker has taken one connection and then stalls or goes away."""
    deadline, reached = time.monotonic() + _START_PATIENCE, False
    while True:
        link = Link(options)
        try:
            return await link.open(group)
        except BrokerError as error:
            if isinstance(error, Denied) or not (reached or link.reached) or time.monotonic() > deadline:
                raise
            if not reached:
                log.warning("%s. Trying again for up to %g s", error, _START_PATIENCE)
            reached = True
        await asyncio.sleep(_START_PAUSE)


class Connector:
    def __init__(self, link: Link, group: str) -> None:
        self.link = link
        """The latest one, which may be lost."""
        self.group = group
        self._closed = False
        self._changed = asyncio.Condition()
        self._causes: set[str] = set()
        """Of the failures to connect that were logged in this outage."""
        self._options = link.options
        self._stalls = Stalls(link.options.heartbeat)
        self._task = asyncio.create_task(self._keep_open(), eager_start=False)

    async def ready(self) -> Link:
        async with self._changed:
            await self._changed.wait_for(lambda: self._closed or not self.link.lost.done())
        if self._closed:
            raise BrokerError("The RabbitMQ adapter is closed")
        return self.link

    async def close(self) -> None:
        self._closed = True
        self._stalls.close()
        self._task.cancel()
        await asyncio.wait([self._task])
        await self._notify()
        await self.link.close()

    async def _keep_open(self) -> None:
        await self._wait_for_loss()
        while True:
            await AsyncRetrying(wait=_BACK_OFF, retry=retry_if_not_result(bool))(self._reconnect)

    async def _reconnect(self) -> bool:
        """Open a link and wait for its end. Returns whether there was one, and it lasted."""
        options = self._options
        try:
            self.link = await Link(options).open(self.group)
        except BrokerError as error:
            if str(error) not in self._causes:
                self._causes.add(str(error))
                log.warning("%s. Still trying", error)
            return False
        opened = time.monotonic()
        self._causes.clear()
        log.info("Connected to RabbitMQ at %s again", options.address)
        await self._notify()
        await self._wait_for_loss()
        return time.monotonic() - opened >= _SHORT_LIFE

    async def _wait_for_loss(self) -> None:
        log.warning("%s. Reconnecting", await asyncio.shield(self.link.lost))
        heartbeat = self._options.heartbeat
        if stall := self._stalls.dropped():
            heartbeat = max(min(math.ceil(stall), LONGEST_WAIT), heartbeat)
            log.warning(
                "RabbitMQ dropped this worker again while its event loop stood still, for up to %.0f s, "
                "so messages are being repeated. Its next connection has a heartbeat of %d s. "
                "Blocking code belongs in a plain `def`",
                stall,
                heartbeat,
            )
        self._options = self._options.asking_for(heartbeat)

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()
