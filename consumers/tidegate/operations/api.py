"""The operator's side of an app."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tidegate.runtime.engine import Engine


class Operations:
    @asynccontextmanager
    async def joined(self, engine: Engine, replay: str | None) -> AsyncIterator[None]:
        """Entered before the engine reads anything, and left once it has drained."""
        yield
