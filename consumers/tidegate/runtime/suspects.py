"""Finding the message that kills the process.

A suspect's count of deaths is raised, and stored, before it starts. From two deaths on it runs alone,
so that the next death is its own.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from tidegate.errors import BrokerError
from tidegate.history import History
from tidegate.scheduling.job import Job
from tidegate.scheduling.scheduler import Scheduler

# How long others are kept out, and are waited for. It doubles with each further death, for slow killers.
_EXCLUSION = 3.0
_MOST_DOUBLINGS = 6
_POLL = 0.005


class Suspects:
    def __init__(self, scheduler: Scheduler, busy: Callable[[], int]) -> None:
        self._scheduler = scheduler
        self._busy = busy
        self._turn = asyncio.Lock()
        self._isolating = 0

    @asynccontextmanager
    async def watching(self, job: Job, survived: Callable[[Job], None]) -> AsyncIterator[None]:
        """Wraps the run of a job, or batch, that has a suspect among its members."""
        marks = {one: one.history for one in job.members if one.history and one.history.deaths}
        deaths = max(history.deaths for history in marks.values())
        isolation = None
        try:
            if deaths < 2:
                await _store({one: was._replace(deaths=was.deaths + 1) for one, was in marks.items()})
            else:
                ready = asyncio.get_running_loop().create_future()
                isolation = asyncio.create_task(self._isolate(marks, deaths, ready), eager_start=False)
                await ready
            yield
        except asyncio.CancelledError:
            if job.holding.ending:
                for one in marks:
                    survived(one)
                await _store(marks)
            raise
        else:
            if isolation is not None:
                # Its settlement may not have reached the broker when the next suspect kills the process.
                await _store({one: was._replace(deaths=0, deaths_alone=0) for one, was in marks.items()})
        finally:
            if isolation is not None:
                isolation.cancel()
            if job.holding.ending:
                for one in marks:
                    survived(one)

    async def _isolate(self, marks: dict[Job, History], deaths: int, ready: asyncio.Future[None]) -> None:
        loop = asyncio.get_running_loop()
        self._isolating += 1
        self._scheduler.halted = True
        try:
            async with self._turn:
                deadline = loop.time() + _EXCLUSION
                while self._busy() > self._isolating and loop.time() < deadline:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL)
                in_company = {one: was._replace(deaths=was.deaths + 1) for one, was in marks.items()}
                alone = {
                    one: was._replace(deaths_alone=was.deaths_alone + 1) for one, was in in_company.items()
                }
                await _store(alone if self._busy() <= self._isolating else in_company)
                if not ready.done():
                    ready.set_result(None)
                await asyncio.sleep(_EXCLUSION * 2 ** min(deaths - 2, _MOST_DOUBLINGS))
                await _store(in_company)
        finally:
            self._isolating -= 1
            self._scheduler.halted = self._isolating > 0
            self._scheduler.wake()


async def _store(marks: dict[Job, History]) -> None:
    # Without the mark a death goes uncounted, which is better than stopping for a broker that is away.
    with suppress(BrokerError):
        await asyncio.gather(
            *(job.holding.assignment.remember(job.message, mark) for job, mark in marks.items())
        )
