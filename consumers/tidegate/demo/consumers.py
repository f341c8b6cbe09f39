"""The consumers that the demo compares."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from tidegate.app import App
from tidegate.demo.score import Score
from tidegate.demo.story import Work
from tidegate.settings import Settings

MAX_CONCURRENCY = 64
SOURCES = ("payments", "reports")
# Tidegate's own first wait.
RETRY_AFTER = 1.0


class _SealedApp(App):
    """A `tidegate.toml` or `TIDEGATE_*` variable that is about was meant for another app."""

    @property
    def settings(self) -> Settings:
        return Settings(group="demo", grace=0)


def protected(score: Score, works: Sequence[Work]) -> App:
    app = _SealedApp()
    database = app.dependency("database", max_concurrency=MAX_CONCURRENCY)

    @app.handler("payments", priority="urgent", uses=database, tenant="header:tenant")
    async def charge(number: int) -> None:
        await score.handle(works[number])

    @app.handler("reports", priority="background", uses=database)
    async def report(number: int) -> None:
        await score.handle(works[number])

    return app


@asynccontextmanager
async def unprotected(score: Score, each: int) -> AsyncIterator[Callable[[Work], None]]:
    """`each` calls at once for each source, in order of arrival. Yields the way to send it a message.

    It pays for no broker and never gives up on a message, and a retry that waits holds nothing up.
    """
    loop = asyncio.get_running_loop()
    queues = {source: asyncio.PriorityQueue[Work]() for source in SOURCES}

    async def consume(queue: asyncio.PriorityQueue[Work]) -> None:
        while True:
            work = await queue.get()
            try:
                await score.handle(work)
            except TimeoutError:
                loop.call_later(RETRY_AFTER, queue.put_nowait, work)

    tasks = [asyncio.create_task(consume(queue)) for queue in queues.values() for _ in range(each)]
    try:
        yield lambda work: queues[work.source].put_nowait(work)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
