"""Background tasks, and waiting."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine

from tidegate_kafka.protocol import KafkaError

# Short enough to hide a change of leader, and long enough that an outage costs next to no CPU.
BACK_OFF = 0.1

log = logging.getLogger("tidegate.kafka")


class Tasks:
    """Tasks that end together."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work, eager_start=False)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def repeat(self, step: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """Run `step` again and again. Nothing that it raises ends the task."""
        return self.start(_repeat(step))

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def stop(self) -> None:
        self.cancel()
        if self._running:
            await asyncio.wait(self._running)


async def _repeat(step: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await step()
        except KafkaError as error:
            log.debug("Trying again: %s", error)
            await asyncio.sleep(BACK_OFF if error.passing else 1)
        except Exception:
            log.exception("Unexpected error in the Kafka adapter")
            await asyncio.sleep(1)


async def wait(event: asyncio.Event, timeout: float | None = None) -> None:
    """Wait for the event or the timeout, and clear the event."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
    event.clear()


async def persist[T](attempt: Callable[[], Awaitable[T]], patience: float) -> T:
    """Try again after a passing fault, for `patience` seconds."""
    deadline = asyncio.get_running_loop().time() + patience
    while True:
        try:
            return await attempt()
        except KafkaError as error:
            if not error.passing or asyncio.get_running_loop().time() > deadline:
                raise
        await asyncio.sleep(BACK_OFF)
