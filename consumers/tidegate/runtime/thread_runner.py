"""Runs a plain `def` handler in a thread, with no task or future waiting for it."""

import asyncio
import contextvars
import inspect
from typing import Any

from tidegate.dependencies.dependency import RUNNER
from tidegate.handler import GENERATORS, unrun_generator
from tidegate.runtime.runner import SLICE, Runner
from tidegate.runtime.threads import NOT_STARTED, Call
from tidegate.scheduling.job import Job
lazy from tidegate.runtime.workers import Workers


class ThreadRunner(Runner):
    def __init__(self, pool: Workers, context: contextvars.Context) -> None:
        super().__init__(pool)
        self.in_thread = True
        self._context = context
        self._call = Call(self._ended)
        context.run(RUNNER.set, self)

    def start(self, job: Job, now: float) -> None:
        route = job.route
        assert route.bind is not None
        self.job = job
        self.started = now
        self.deadline = now + route.timeout
        call, context = self._call, self._context.copy()
        try:
            call.function, call.argument = context.run(route.bind, job)
        except BaseException as error:
            self._ended(None, error, 0.0)
        else:
            call.context, call.assignment = context, job.holding.assignment
            self._pool.threads.submit(call)

    def close(self) -> None:
        if self.task is None:
            self._ended(None, asyncio.CancelledError(), 0.0)
        else:
            self._cancel()

    def _cancel(self) -> None:
        assert self.task is not None
        # A task that is cancelled before its first step runs none of its code.
        self._pool.loop.call_soon(self.task.cancel)

    def _ended(self, result: Any, error: BaseException | None, took: float) -> None:
        """`took` leaves out the waits for a thread and for the loop, which are not the tenant's doing."""
        job, pool = self.job, self._pool
        if job is None:
            return
        if isinstance(error, KeyboardInterrupt):
            raise error
        if result is not None and isinstance(result, GENERATORS):
            error = unrun_generator()
        if error is not None:
            self._failed(job, error, self.started + took)
            pool.rechecked = None
        elif result is not None and (result is NOT_STARTED or inspect.isawaitable(result)):
            # A lambda or a wrapper may only have made the coroutine that does the work.
            self.in_thread, self.spoiled = False, True
            self._call.began = self.started  # The task times all of it.
            self.task = pool.loop.create_task(
                self._await(job, result), context=self._context, eager_start=False
            )
            return
        else:
            route, started = job.route, self.started
            # Handlers that hold the GIL queue for a thread, and the limit must see that or it would only
            # lengthen the queue. A wait of one slice is the price of handing over in bulk.
            queued = self._call.began - started - SLICE
            route.succeeded(job, started, started + took + queued if queued > 0.0 else started + took)
            now = pool.clock.now()
            if self.spoiled or self._run is not None or now > pool.slice_ends:
                self._release(job, took)
                pool.rechecked = None
            else:
                if pool.rechecked is not route:
                    pool.rechecked = route
                    route.recheck()
                if (job := route.follow(job, took, now)) is not None:
                    if job.history is None:
                        self.start(job, now)
                        return
                    route.put_back(job)
                self.job = None
        pool.take_back(self)

    async def _await(self, job: Job, result: Any) -> None:
        now = self._pool.clock.now
        try:
            if result is NOT_STARTED:
                await self.wait_for_lease(job)
                result = job.route.call(job)
            await result
        except BaseException as error:
            if self._destroyed():
                raise
            self._ended(None, error, now() - self.started)
        else:
            self._ended(None, None, now() - self.started)
