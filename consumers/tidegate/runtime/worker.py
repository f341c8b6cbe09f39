"""A long-lived task that runs one job after another."""

import asyncio
import contextvars
import math
from typing import Any

from tidegate.dependencies.dependency import RUNNER
from tidegate.dependencies.place import WITHIN
from tidegate.runtime.runner import SLICE, Runner
from tidegate.scheduling.job import Job
lazy from tidegate.runtime.workers import Workers


class Worker(Runner):
    """A job that needs only a thread is passed on to a `ThreadRunner`, and the worker takes the next."""

    task: asyncio.Task[None]

    def __init__(self, pool: Workers, context: contextvars.Context) -> None:
        super().__init__(pool)
        self._context = context
        self.task = pool.loop.create_task(
            self._work(), name="tidegate-worker", context=context, eager_start=False
        )

    def _cancel(self) -> None:
        self.task.cancel()

    async def _work(self) -> None:
        RUNNER.set(self)
        WITHIN.set(())  # As a `call()` block leaves it, which so does not count as left behind.
        pool, context, task = self._pool, self._context, self.task
        clean = context.copy()
        take, clock = pool.scheduler.take, pool.clock.now
        now, job = clock(), None
        while True:
            if job is None:
                if (job := take(now)) is None:
                    if not await pool.idle():
                        return
                    now = clock()
                    continue
                if not pool.pumping:
                    pool.wake()
                    pool.slice_ends = now + SLICE
            turn, route = pool.turn, job.route
            if route.bind is not None and job.history is None:
                pool.thread_runner().start(job, now)
                now, job = clock(), None
                if now > pool.slice_ends:
                    if not await pool.idle():
                        return
                    now = clock()
                continue
            if pool.stamps:
                self.stamp()
                clean = context.copy()
            self.job = job
            self.started = now
            self.deadline = now + route.timeout
            try:
                if job.history is None:
                    await route.call(job)
                else:
                    await self._call_again(job)
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt) or self._destroyed():
                    raise
                self._failed(job, error, clock())
                now, job = clock(), None
            else:
                now = clock()
                self.job = None
                route.succeeded(job, self.started, now)
            # What a handler left behind must not reach the next message, so a new worker takes over.
            try:
                if task.cancelling() or context != clean:
                    self.spoiled = True
            except Exception:  # Some values refuse to be compared, as arrays do.
                self.spoiled = True
            if job is not None:
                if turn == pool.turn and now <= pool.slice_ends and self._run is None and not self.spoiled:
                    job = route.follow(job, now - self.started, now)
                    continue
                self._release(job, now - self.started)
                job = None
            if self.spoiled:
                return
            if turn == pool.turn and now > pool.slice_ends:
                if not await pool.idle():
                    return
                now = clock()

    async def _call_again(self, job: Job) -> Any:
        route = job.route
        for member in job.members:
            if member.history is not None:
                member.history = route.blame.refunded(member, member.history)
        job.history = next(member.history for member in job.members if member.history)
        if job.history.first_failed:
            for bulkhead in route.bulkheads:
                bulkhead.calls.retries += 1
        if not any(member.history and member.history.deaths for member in job.members):
            return await route.call(job)
        self.started = self.deadline = math.inf
        async with self._pool.suspects.watching(job, self._pool.settlements[route].survived):
            await self.wait_for_lease(job)
            await route.call(job)
            self.deadline = math.inf
        return None
