"""The app's connection to its broker, open for as long as anything uses it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tidegate.broker import Broker
from tidegate.errors import ConfigError
from tidegate.settings import Settings
from tidegate.shielding import shielded
from tidegate.urls import open_broker


class Connection:
    def __init__(
        self,
        settings: Settings,
        adapter: Broker | None,
        override: Broker | None,
        previous: Connection | None,
    ) -> None:
        self.users = 0
        self._url = settings.broker if override is None else None
        if override is not None:
            self.broker: Broker = override
        elif self._url is None:
            if adapter is None:
                raise ConfigError("No broker is set: pass its URL to App(), or set TIDEGATE_BROKER")
            self.broker = adapter
        elif adapter is not None:
            raise ConfigError(
                "The app has an adapter object, whose options a broker URL would drop: set one only"
            )
        elif previous is not None and previous._url == self._url:
            # The same adapter again, because an embedded broker keeps its messages in it.
            self.broker = previous.broker
        else:
            self.broker = open_broker(self._url.get_secret_value())
        if settings.group is None:
            raise ConfigError("No group is set: pass group= to App(), or set TIDEGATE_GROUP")
        self._group = settings.group
        self._open = False
        self._changing = asyncio.Lock()

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Broker]:
        self.users += 1
        try:
            async with self._changing:
                if not self._open:
                    await self.broker.connect(self._group)
                    self._open = True
            yield self.broker
        finally:
            try:
                await shielded(self._close_if_last)
            finally:
                self.users -= 1

    async def _close_if_last(self) -> None:
        async with self._changing:
            if self._open and self.users == 1:
                self._open = False
                await self.broker.close()
