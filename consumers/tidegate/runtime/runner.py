"""The record of a running job: its deadline, its `call()` blocks, and what follows when it fails."""

import asyncio
import math
from collections.abc import Sequence
from contextvars import ContextVar

from tidegate.dependencies.bulkhead import Bulkhead
from tidegate.dependencies.place import Place
from tidegate.outcomes import Defer, Invalid, Overloaded, Park, Refused, verdict
from tidegate.overload.levels import Level
from tidegate.scheduling.job import Job
lazy from tidegate.runtime.workers import Workers

SLICE = 0.002
"""Handlers that never wait give the loop a turn this often: commits and heartbeats wait no longer."""
_STAMP: ContextVar[int] = ContextVar("tidegate_stamp")


class Run:
    """What the `call()` blocks of one run of a handler have done. Most runs never need one."""

    def __init__(self, runner: Runner, job: Job) -> None:
        self.rank = job.route.rank
        self.caller = job.route.kind_of(job), job.tenant
        self.handed_over: set[Bulkhead] = set()
        self.blamed = False
        """Whether the latest call failed, and has been counted against its dependency."""
        self.interrupted: tuple[Bulkhead, float] | None = None
        """A call that was cancelled, or is in a thread: the one to blame if the handler times out."""
        self._runner = runner
        self._job = job
        self._waited = 0.0

    @property
    def deadline(self) -> float:
        return self._runner.deadline

    @property
    def permits(self) -> Sequence[Bulkhead]:
        return [one for one in self._job.route.bulkheads[:-1] if one not in self.handed_over]

    def hand_over(self, bulkhead: Bulkhead) -> float | None:
        route = self._job.route
        route.blame.calls(bulkhead)
        if bulkhead in self.handed_over or bulkhead not in route.bulkheads:
            return None
        route.marks_calls()
        self.handed_over.add(bulkhead)
        self.limit_thread(())
        return self._runner.started

    def nests(self, bulkhead: Bulkhead) -> None:
        self._job.route.own.nesting.feeds.add(bulkhead)

    def waited(self, seconds: float) -> None:
        self._waited += seconds
        self.limit_thread(())

    def limit_thread(self, blocks: Sequence[Place]) -> None:
        runner = self._runner
        if runner.job is self._job:
            first = min(reversed(blocks), key=lambda block: block.deadline, default=None)
            self.interrupted = (first.bulkhead, first.started) if first else None
            if not runner.timed_out:
                run_ends = runner.started + runner.excused + self._waited + self._job.route.settings.timeout
                runner.deadline = min(run_ends, first.deadline if first else math.inf)

    def call_succeeded(self, bulkhead: Bulkhead) -> None:
        self.blamed = False

    def call_failed(self, bulkhead: Bulkhead, error: BaseException, started: float) -> None:
        if isinstance(error, asyncio.CancelledError):
            self.interrupted = bulkhead, started
        else:
            self.blamed = True
            self._runner.blame(self._job, bulkhead, error, started)


class Runner:
    """Serves one job after another, until it is `spoiled`. A subclass says how a job is run."""

    def __init__(self, pool: Workers) -> None:
        self.job: Job | None = None
        self.started = 0.0
        self.deadline = math.inf
        self.timed_out = False
        self.revoked = False
        self.spoiled = False
        self.in_thread = False
        self.task: asyncio.Task[None] | None = None
        self._blamed = self._left_running = False
        self._pool = pool
        self._run: Run | None = None
        self._stamp = 0
        self._excused = math.nan, 0.0

    @property
    def excused(self) -> float:
        """Seconds for which the loop has stood still during this job."""
        started, seconds = self._excused
        return seconds if started == self.started else 0.0

    @property
    def level(self) -> Level | None:
        job = self.job
        return None if job is None or self._outlived else job.route.level

    @property
    def abandoned(self) -> bool:
        # A stop forgets the job, though its thread goes on.
        return self._left_running and (self.job is not None or self._pool.closed) and not self._outlived

    @property
    def given_back(self) -> bool:
        return self.revoked or self._pool.closed

    @property
    def _outlived(self) -> bool:
        """Whether the running code was started by the handler of an earlier job."""
        return _STAMP.get(self._stamp) != self._stamp

    def stamp(self) -> None:
        """Mark the context as a new job's. The tasks that its handler starts inherit the mark."""
        self._stamp += 1
        _STAMP.set(self._stamp)

    def run(self) -> Run | None:
        if self._outlived:
            return None
        if self._run is None and self.job is not None:
            self._run = Run(self, self.job)
        return self._run

    def excuse(self, seconds: float) -> None:
        # Kept with the job's start, so that no job has to clear it.
        self._excused = self.started, self.excused + seconds
        self.deadline += seconds

    def time_out(self) -> None:
        """A thread cannot be stopped, so it keeps its key and permits; only its dependency hears at once."""
        assert self.job is not None
        self.timed_out, self.spoiled, self.deadline = True, True, math.inf
        self.job.route.timed_out(self.job.holding.clock.now() - self.started)
        if self.in_thread:
            self._blamed = True
            self._blame_run(self.job, TimeoutError())
        else:
            self._cancel()

    def revoke(self) -> None:
        self.revoked = self.spoiled = True
        self._left_running = self.in_thread
        if not self.in_thread:
            self._cancel()

    async def wait_for_lease(self, job: Job) -> None:
        """Begin the job's time anew once it may start. It is given back if its assignment ends first."""
        holding = job.holding
        self.deadline = math.inf
        while not holding.ending and holding.clock.now() > holding.assignment.lease:  # noqa: ASYNC110
            await asyncio.sleep(SLICE * 10)
        if holding.ending:
            self.revoked = self.spoiled = True
            raise asyncio.CancelledError
        self.started = holding.clock.now()
        self.deadline = self.started + job.route.timeout

    def blame(self, job: Job, bulkhead: Bulkhead, error: BaseException, started: float) -> None:
        # A batch's error says nothing yet, because one bad item fails them all.
        if len(job.members) == 1 or isinstance(error, (Overloaded, TimeoutError)):
            self._pool.collect()
            job.route.blame.failed(job, bulkhead, error, started)
            job.route.set_gate()

    def close(self) -> None:
        self._cancel()

    def _cancel(self) -> None:
        raise NotImplementedError

    def _destroyed(self) -> bool:
        """Whether an error comes from the collector closing the task, rather than from its handler."""
        return asyncio.current_task(self._pool.loop) is not self.task

    def _release(self, job: Job, elapsed: float) -> None:
        job.route.release(job, elapsed, self._run.handed_over if self._run else ())
        self.job = self._run = None

    def _failed(self, job: Job, error: BaseException, now: float) -> None:
        route = job.route
        error = verdict(error)
        given_back = self.given_back or self._pool.torn_down
        if self.timed_out and not isinstance(error, (Park, Defer, Overloaded)):
            error = TimeoutError("the handler timed out").with_traceback(error.__traceback__)
        if not (given_back or self._blamed or isinstance(error, (Park, Defer, Refused, Invalid))):
            self._blame_run(job, error)
        self._release(job, max(0.0, now - self.started))
        for member in route.split(job, isolate=not (given_back or isinstance(error, (Defer, Overloaded)))):
            if given_back:
                member.holding.rest(member)
            else:
                self._pool.settlements[route].failed(member, error, self.started)

    def _blame_run(self, job: Job, error: BaseException) -> None:
        run = self._run
        if run is not None and run.interrupted and isinstance(error, TimeoutError):
            self.blame(job, run.interrupted[0], error, run.interrupted[1])
        elif run is None or not run.blamed:
            self.blame(job, job.route.whole_call, error, self.started)
