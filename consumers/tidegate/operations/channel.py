"""One end of the fleet channel: it keeps listening, and keeps the standing orders."""

import asyncio
import logging
from collections.abc import Callable

from tidegate.broker import Broker
from tidegate.errors import BrokerError, TidegateError, describe
from tidegate.operations import orders
from tidegate.operations.orders import OrderBook

log = logging.getLogger("tidegate")

_RETRY_AFTER = 1.0
# Reading the kept values takes milliseconds, or a few seconds when the channel has to be created first.
_PATIENCE = 20.0
_FAILURES_BORNE = 3
_SEND_WITHIN = 5.0


async def send(broker: Broker, key: str, value: bytes | None, *, keep: bool = False) -> None:
    try:
        async with asyncio.timeout(_SEND_WITHIN):
            await broker.broadcast(key, value, keep=keep)
    except TimeoutError:
        raise BrokerError(
            f"The broker did not confirm a broadcast within {_SEND_WITHIN:g} s. It may still arrive"
        ) from None


class Channel:
    def __init__(self, broker: Broker, on_value: Callable[[str, bytes | None], None]) -> None:
        self.broker = broker
        self.book = OrderBook()
        self.ready = asyncio.Event()
        """Set once the kept values have been read, and for as long as later ones are heard."""
        self.on_orders: Callable[[], None] = lambda: None
        self._on_value = on_value
        self._opened: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._fault = f"nothing came within {_PATIENCE:g} s"

    async def listen(self) -> None:
        """Runs until it is cancelled."""
        failures = 0
        while True:
            try:
                await self._listen()
            except Exception as error:
                # Whatever it was, giving up would leave this worker deaf to orders.
                self._fault = str(error) if isinstance(error, TidegateError) else describe(error)
                # A broker that is away says nothing about the channel, and gets the whole of the patience.
                failures += self.broker.connected
                if failures >= _FAILURES_BORNE and not self._opened.done():
                    self._opened.set_result(self._fault)
            self.ready.clear()
            await asyncio.sleep(_RETRY_AFTER)

    async def opened(self) -> None:
        """Wait for the kept values. `listen` goes on trying after this has raised."""
        await asyncio.wait([self._opened], timeout=_PATIENCE)
        fault = self._opened.result() if self._opened.done() else self._fault
        if fault is not None:
            raise BrokerError(f"The fleet channel cannot be read: {fault}")

    async def _listen(self) -> None:
        # The old orders stand until the new set is whole.
        book = OrderBook()
        async for key, value in self.broker.listen():
            if key.startswith(orders.PREFIX):
                book.hear(key, value)
            elif key:
                self._on_value(key, value)
                continue
            else:
                self.book = book
                self.ready.set()
                if not self._opened.done():
                    self._opened.set_result(None)
            if book is self.book:
                self.on_orders()
