"""The messages held under one assignment, and the order of their keys."""

import asyncio
from collections.abc import Callable, Collection, Sequence

from tidegate.broker import Assignment
from tidegate.clock import Clock
from tidegate.scheduling.job import Job


class Holding:
    """The first held job of each key is its *head*. Only heads reach the scheduler."""

    def __init__(
        self, assignment: Assignment, clock: Clock, resume: Callable[[Job], None], refill: Callable[[], None]
    ) -> None:
        self.assignment = assignment
        self.clock = clock
        self.began = clock.now()
        self.held: dict[Job, None] = {}
        """In order of arrival."""
        self.bytes = 0
        self.ending = False
        self.countdown = 0
        """Settlements left until `refill` is called. Not positive while there is room."""
        self.tasks: set[asyncio.Task[None]] = set()
        self._resume = resume
        self._refill = refill
        self._last: dict[bytes, Job] = {}
        """The latest job of each key."""

    def admit(self, jobs: Sequence[Job]) -> None:
        held, last, size = self.held, self._last, 0
        for job in jobs:
            held[job] = None
            size += job.size
            key = job.key
            if key is not None:
                job.follower = None
                ahead = last.setdefault(key, job)
                if ahead is not job:
                    ahead.follower = last[key] = job
                    continue
            if job.history is None:
                job.route.queue.push(job)
            else:
                self._resume(job)
        self.bytes += size

    def settle(self, job: Job) -> None:
        self.assignment.settle(job.message)
        del self.held[job]
        self.bytes -= job.size
        if job.key is not None:
            head, job.follower = job.follower, None
            if head is None:
                if not self.ending:
                    del self._last[job.key]
            elif head.busy:
                pass  # It is in the same batch.
            elif head.history is None:
                head.route.queue.push(head)
            else:
                self._resume(head)
        if job.lane is not None:
            job.lane.release()
        elif self.countdown > 0:
            self.countdown -= 1
            if not self.countdown:
                self._refill()

    def rest(self, job: Job) -> bool:
        """A busy job goes back to waiting. False if the assignment is ending, which gives it back instead."""
        job.busy = False
        if self.ending:
            self.held.pop(job, None)
        return not self.ending

    def chain(self, heads: Sequence[Job], size: int, clears: Callable[[Job], bool] | None) -> list[Job]:
        """Take followers of these heads, to fill their batch up to `size`."""
        chained: list[Job] = []
        count = len(heads)
        for head in heads:
            job = None if head.key is None else head.follower
            while job is not None and count < size:
                if job.route is not head.route or job.history is not None or 0 < job.company <= count:
                    break
                if clears is not None and not clears(job):
                    break
                size = min(size, job.company or size)
                job.busy = True
                head.queue.credit -= head.queue.cost
                chained.append(job)
                job, count = job.follower, count + 1
        return chained

    def unchain(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self.rest(job)

    def remove(self, jobs: Collection[Job]) -> None:
        """Let go of jobs that are not busy. With each one must come all the later ones of its key."""
        for job in jobs:
            del self.held[job]
            self.bytes -= job.size
            if job.timer is not None:
                job.timer.cancel()
            if job.key is not None:
                job.follower = None
                self._last.pop(job.key, None)
        if jobs:
            for job in self.held:
                if job.key is not None and job.follower in jobs:
                    job.follower, self._last[job.key] = None, job
        for route in {job.route for job in jobs}:
            route.discard(jobs)

    def end(self) -> None:
        """Start nothing more. What is busy stays held until it is settled or comes to rest."""
        self.ending = True
        self.remove({job for job in self.held if not job.busy})
        for job in self.held:
            job.follower = None
        self._last.clear()
