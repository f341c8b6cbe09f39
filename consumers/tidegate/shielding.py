"""Clean-up that finishes inside a cancelled anyio scope."""

import sys
from collections.abc import Awaitable, Callable
from contextlib import nullcontext


async def shielded(close: Callable[[], Awaitable[None]]) -> None:
    """asyncio cancels a task once, but anyio cancels it again at every `await` that it does not shield."""
    anyio = sys.modules.get("anyio")
    with anyio.CancelScope(shield=True) if anyio else nullcontext():
        await close()
