"""Waiting on a condition."""

import asyncio
import inspect

# Long enough for a rebalance on a loaded machine. A passing test never waits it out.
PATIENCE = 30


async def eventually(condition, what="the condition", timeout=PATIENCE):
    """Return the first true result of `condition()`, which may be asynchronous.

    `what` completes "Still waiting for ...". It may be a function, which is called on failure.
    """
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout
    pause = 0.002
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        if loop.time() > deadline:
            raise AssertionError(f"Still waiting for {what() if callable(what) else what} after {timeout} s")
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.05)
