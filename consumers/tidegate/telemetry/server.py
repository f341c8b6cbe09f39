"""The read-only HTTP port."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tidegate.runtime.engine import Engine


@asynccontextmanager
async def serving(engine: Engine) -> AsyncIterator[None]:
    """Entered before the engine reads anything, and left once it has drained."""
    yield
