"""The pool of workers: waking as many as there is work for, and timing their jobs out."""

import asyncio
import contextvars
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from tidegate.clock import Clock
from tidegate.dependencies.calls import TICK
from tidegate.runtime.runner import SLICE, Runner
from tidegate.runtime.settlement import Settlement
from tidegate.runtime.suspects import Suspects
from tidegate.runtime.thread_runner import ThreadRunner
from tidegate.runtime.threads import Threads
from tidegate.runtime.worker import Worker
from tidegate.scheduling.holding import Holding
from tidegate.scheduling.job import Job
from tidegate.scheduling.route import Route
from tidegate.scheduling.scheduler import Scheduler

_LARGEST_BURST = 128
# A timeout fires at most a tenth of its length late, and the watch runs no more often than this.
_FINEST_WATCH = 0.002
CLEAN_UP = 1.0
"""Seconds that cancelled handlers get for their `finally` blocks."""


class Workers:
    """A worker that starts a job schedules the pump, which runs as soon as that job waits or the slice ends.

    The pump wakes more workers, doubling their number for as long as all of them find work.
    """

    def __init__(self, clock: Clock, collect: Callable[[], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.clock = clock
        self.collect = collect
        self.scheduler = Scheduler(self.wake)
        self.suspects = Suspects(self.scheduler, lambda: len(self.jobs()))
        self.threads = Threads(self._before_results)
        self.settlements: dict[Route, Settlement] = {}
        self.context = contextvars.copy_context()
        """What each handler starts with."""
        self.stamps = False
        """Whether to stamp each job's context. With no named dependency, there is no `call()` to need it."""
        self.pumping = False
        self.turn = 0
        self.slice_ends = 0.0
        self.rechecked: Route | None = None
        """The route whose `recheck` holds for the threads' results that are being settled."""
        self.closed = False
        self._all: dict[Runner, None] = {}
        self._spare: list[ThreadRunner] = []
        self._idle: list[asyncio.Future[bool]] = []
        self._burst = 1
        self._watch_every = TICK
        self._watch: asyncio.TimerHandle | None = None
        self._canary: asyncio.Task[object] | None = None

    @property
    def torn_down(self) -> bool:
        """Whether every task has been cancelled at once, as when `asyncio.run` ends around a running app."""
        return self._canary is not None and self._canary.cancelling() > 0 and not self.closed

    def add(self, route: Route, settlement: Settlement) -> None:
        if self._canary is None:
            self._canary = self.loop.create_task(
                asyncio.Event().wait(), name="tidegate-canary", eager_start=False
            )
        self.settlements[route] = settlement
        for bulkhead in route.bulkheads:
            bulkhead.on_room = self.wake
        self._watch_every = max(_FINEST_WATCH, min(self._watch_every, route.timeout / 10))

    def wake(self) -> None:
        if not self.pumping:
            self.pumping = True
            self.loop.call_soon(self._pump)

    def idle(self) -> asyncio.Future[bool]:
        """Resolves to whether the worker is still wanted."""
        self._burst = 1
        future = self.loop.create_future()
        self._idle.append(future)
        return future

    def thread_runner(self) -> ThreadRunner:
        if self._spare:
            return self._spare.pop()
        runner = ThreadRunner(self, self.context.copy())
        self._all[runner] = None
        return runner

    def take_back(self, runner: ThreadRunner) -> None:
        if runner.spoiled:
            del self._all[runner]
        else:
            self._spare.append(runner)
        self.wake()

    def jobs(self) -> list[Job]:
        return [runner.job for runner in self._all if runner.job is not None]

    def begun_before(self, moment: float) -> defaultdict[Route, list[Job]]:
        jobs = defaultdict(list)
        for runner in self._all:
            if runner.started < moment and runner.job is not None:
                jobs[runner.job.route].append(runner.job)
        return jobs

    def cancel(self, holding: Holding) -> bool:
        """Give up on the assignment's running jobs. Returns whether there were any."""
        runners = [runner for runner in self._all if runner.job and runner.job.holding is holding]
        for runner in runners:
            runner.revoke()
        return bool(runners)

    def trim(self) -> None:
        """Let half of the idle runners go."""
        for _ in range(len(self._spare) // 2):
            del self._all[self._spare.pop()]
        half = len(self._idle) // 2
        leaving, self._idle = self._idle[:half], self._idle[half:]
        for future in leaving:
            if not future.done():
                future.set_result(False)

    async def close(self) -> None:
        self.closed = True
        if self._watch is not None:
            self._watch.cancel()
        if self._canary is not None:
            self._canary.cancel()
        for runner in list(self._all):
            runner.close()
        if tasks := [runner.task for runner in self._all if runner.task is not None]:
            await asyncio.wait(tasks, timeout=CLEAN_UP)
        self.threads.close()

    def _pump(self) -> None:
        self.pumping = False
        self.turn += 1
        if self.closed:
            return
        if self._watch is None:
            self._arm_watch()
        if not self.scheduler.active or self.scheduler.halted:
            return
        burst, self._burst = self._burst, min(2 * self._burst, _LARGEST_BURST)
        while burst:
            if not self._idle:
                self._hire()
            elif (future := self._idle.pop()).done():
                continue
            else:
                future.set_result(True)
            burst -= 1

    def _before_results(self) -> None:
        self.rechecked, self.slice_ends = None, self.clock.now() + SLICE
        self.wake()

    def _hire(self) -> None:
        worker = Worker(self, self.context.copy())
        self._all[worker] = None
        worker.task.add_done_callback(partial(self._retire, worker))

    def _retire(self, worker: Worker, task: asyncio.Task[None]) -> None:
        del self._all[worker]
        if not task.cancelled() and (error := task.exception()) is not None:
            self.loop.call_exception_handler({"message": "A Tidegate worker failed", "exception": error})
        if worker.spoiled and not self.closed:
            self._hire()
        self.wake()

    def _arm_watch(self) -> None:
        self._watch = self.loop.call_later(
            self._watch_every, self._look, self.clock.now() + self._watch_every
        )

    def _look(self, expected: float) -> None:
        now = self.clock.now()
        # While the loop stood still no handler could finish, and that is not their fault.
        stood_still = now - expected if now - expected > TICK else 0.0
        self._watch = None
        for runner in self._all:
            if runner.job is not None:
                if self._watch is None:
                    self._arm_watch()
                if stood_still:
                    runner.excuse(stood_still)
                if now >= runner.deadline and not runner.revoked:
                    runner.time_out()
