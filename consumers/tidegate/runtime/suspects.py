"""Finding the message that kills the process.

A suspect's count of deaths is raised, and stored, before it starts. From two deaths on it runs alone,
so that the next death is its own.

One death can make thousands of suspects, too many to wait a round trip each. So after the first few seconds
they are marked in bulk, ahead of their turn. That mark counts no death, since most of them will not have
started when one comes. It only makes the next owner mark each as it starts.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from tidegate.errors import BrokerError
from tidegate.history import SUSPECTED, History
from tidegate.runtime.settlement import Fault
from tidegate.runtime.window import Window
from tidegate.scheduling.holding import Holding
from tidegate.scheduling.job import Job
from tidegate.scheduling.scheduler import Scheduler

# How long others are kept out, and are waited for. It doubles with each further death, for slow killers.
_EXCLUSION = 3.0
_MOST_DOUBLINGS = 6
_POLL = 0.005
# A killer is usually among the first suspects, and costs one death more if it is marked in bulk.
_ONE_BY_ONE = 2.0
# A suspect that comes after this many seconds with none is another death's.
_QUIET = 10.0
# A mark that takes less than this share of a handler's time is not worth that death.
_CHEAP = 0.1


class Suspects:
    def __init__(self, scheduler: Scheduler, busy: Callable[[], int]) -> None:
        self._scheduler = scheduler
        self._busy = busy
        self._turn = asyncio.Lock()
        self._isolating = 0
        self._first_at = self._latest_at = -math.inf
        self._mark_time = 0.0
        self._marking: set[Job] = set()

    def mark_ahead(self, holding: Holding, window: Window, now: float) -> None:
        """Each tick. Suspects with nothing stored become ordinary jobs, once they have a mark."""
        if now - self._latest_at > _QUIET or now - self._first_at < _ONE_BY_ONE:
            return
        if jobs := [job for job in holding.held if self._can_mark(job) and job not in self._marking]:
            window.hold_for(self._mark_time)
            task = asyncio.create_task(self._mark(jobs), eager_start=False)
            self._marking.update(jobs)
            holding.tasks.add(task)
            task.add_done_callback(holding.tasks.discard)
            task.add_done_callback(lambda _: self._marking.difference_update(jobs))

    @asynccontextmanager
    async def watching(self, job: Job, survived: Callable[[Job], None]) -> AsyncIterator[None]:
        """Wraps the run of a job, or batch, that has a suspect among its members."""
        marks = {one: one.history for one in job.members if one.history and one.history.deaths}
        deaths = max(history.deaths for history in marks.values())
        isolation = None
        try:
            if deaths < 2:
                await self._timed({one: was._replace(deaths=was.deaths + 1) for one, was in marks.items()})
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
            for one in marks:
                survived(one)

    def _can_mark(self, job: Job) -> bool:
        waiting = job.history is SUSPECTED and not job.busy and job in job.holding.held
        return waiting and type(job.body) is not Fault and self._mark_time > _CHEAP * job.route.mean_time

    async def _mark(self, jobs: list[Job]) -> None:
        # Equal to `SUSPECTED`, but not it, so that it is known for a stored one when it comes back.
        marks = dict.fromkeys(filter(self._can_mark, jobs), History(deaths=1))
        if marks and await self._timed(marks):
            for job in marks:
                if job.history is SUSPECTED and not job.busy:
                    job.history = None

    async def _timed(self, marks: dict[Job, History]) -> bool:
        now = next(iter(marks)).holding.clock.now
        began = now()
        if began - self._latest_at > _QUIET:
            self._first_at = began
        self._latest_at = began
        stored = await _store(marks)
        self._mark_time = now() - began
        return stored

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


async def _store(marks: dict[Job, History]) -> bool:
    # Without the mark a death goes uncounted, which is better than stopping for a broker that is away.
    with suppress(BrokerError):
        await asyncio.gather(
            *(job.holding.assignment.remember(job.message, mark) for job, mark in marks.items())
        )
        return True
    return False
