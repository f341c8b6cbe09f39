"""Opens the HTTP port, if one is configured."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tidegate.runtime.engine import Engine

# Lazy, because the HTTP server and prometheus-client would add to every program's start.
lazy from tidegate.telemetry.port import Port


@asynccontextmanager
async def serving(engine: Engine, address: tuple[str, int] | None) -> AsyncIterator[None]:
    """Entered before the engine reads anything, and left once it has drained."""
    if address is None:
        yield
        return
    with Port(engine, *address):
        yield
