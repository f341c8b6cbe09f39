"""What becomes of a message that was not handled: a wait, a delayed copy or parking."""

import asyncio
import math
import random
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import ValidationError

from tidegate.broker import DELAY_TIERS, delay_tier
from tidegate.clock import Clock
from tidegate.dependencies.calls import TICK
from tidegate.errors import BrokerError, describe
from tidegate.history import MAX_TEXT_BYTES, NO_HISTORY, History
from tidegate.message import Message
from tidegate.outcomes import Defer, Invalid, Overloaded, Park, Refused
from tidegate.reasons import Reason
from tidegate.runtime.attempts import Attempts, soon
from tidegate.runtime.tally import Action, Tally
from tidegate.scheduling.job import Job

# A source can park this many at once, then one a second, and one more for every two successes.
_BUDGET_AT_FIRST = 100
_BUDGET_A_SECOND = 1.0
_BUDGET_A_SUCCESS = 0.5
_BUDGET_AT_MOST = 1000
# A shorter wait has no tier, so it is spent in memory.
_SHORTEST_TIER = DELAY_TIERS[1]
_LONGEST_BACK_OFF = 5.0
_SURVIVORS_KEPT = 10_000
# What the last owner was running arrives within this many seconds of taking over.
_INHERITED = 5.0
# uvloop rounds a timer to the nearest millisecond, and a retry is never early.
_TIMER_SLACK = 0.001


Observer = Callable[[Action, Message, History], None]


class Fault(NamedTuple):
    """Stands in for the body of a message that was found unusable on arrival."""

    reason: Reason
    error: BaseException | None = None


class Settlement:
    def __init__(self, tally: Tally, clock: Clock) -> None:
        self.budget: float = _BUDGET_AT_FIRST
        self.observer: Observer | None = None
        self._tally = tally
        self._clock = clock
        self._over_budget: deque[tuple[Job, History, str]] = deque()
        self.attempts = Attempts(self, clock)
        self._disconnected_at = -math.inf
        self._refused_copies = 0
        self._survivors: dict[Hashable, bool] = {}

    def failed(self, job: Job, error: BaseException, started: float = math.inf) -> None:
        """The handler raised `error`, or timed out, in a call that began at `started`."""
        wall = self._clock.wall()
        history = (job.history or NO_HISTORY).moved_back(wall)
        if history.deaths or history.deaths_alone:
            # Whatever happened, it did not kill the process.
            history = history._replace(deaths=0, deaths_alone=0)
        if isinstance(error, Park):
            self.park(
                job, history._replace(reason=Reason.REJECTED, error=_stored_text(error)), describe(error)
            )
        elif isinstance(error, Invalid):
            self.unusable(job, Fault(Reason.INVALID, error.__cause__))
        elif isinstance(error, Defer):
            spinning = not error.after and wall - history.deferred_at < TICK
            self.defer(job, history, Reason.REQUESTED, TICK if spinning else error.after)
        elif isinstance(error, Overloaded):
            reason = Reason.REFUSED if isinstance(error, Refused) else Reason.OVERLOADED
            self.defer(job, history, reason, soon() if error.retry_after is None else error.retry_after)
        else:
            self.attempts.charge(job, history._replace(error=_stored_text(error)), error, started)

    def disconnected_since(self, moment: float) -> bool:
        return self._disconnected_at >= moment or Reason.DISCONNECTED in self._tally.troubles

    def resume(self, job: Job) -> None:
        """A job with a history has become the head of its key."""
        history, wall = job.history or NO_HISTORY, self._clock.wall()
        inherited = history is job.message.history and job.arrived - job.holding.began < _INHERITED
        if inherited and not history.deaths:
            # Adapters suspect only messages with no history, but the last owner may have died of a retry too.
            history = history._replace(deaths=1)
        elif history.deaths and self._survivors.pop(_identity(job), False):
            # It stays a suspect, so that its stored mark is overwritten before it runs.
            history = history._replace(deaths=1, deaths_alone=0)
        if (moved := history.moved_back(wall)) is not history:
            history = moved
            if job.key is not None:
                # Stored, or the wait would begin again whenever the message came back from a lane.
                self._wait_in_place(job, history)
                return
        job.history, wait = history, history.due - wall
        if type(job.body) is Fault:
            self.unusable(job, job.body)
        elif history.deaths_alone >= 2:
            self.park_in_budget(job, history._replace(reason=Reason.CRASH))
        elif wait >= _SHORTEST_TIER and job.key is None:
            self._copy(job, lambda: job.holding.assignment.delay(job.message, history, delay_tier(wait)))
        elif wait > 0:
            job.timer = asyncio.get_running_loop().call_later(wait + _TIMER_SLACK, self._ready, job)
        else:
            self._ready(job)

    def park(self, job: Job, history: History, example: str = "") -> None:
        history = history._replace(due=0.0, deferred_at=0.0)

        async def store() -> None:
            await job.holding.assignment.park(job.message, history)
            self._count("parked", job, history, example)

        self._copy(job, store)

    def defer(self, job: Job, history: History, reason: Reason, wait: float, example: str = "") -> None:
        wall = self._clock.wall()
        history = job.history = history._replace(due=wall + wait, deferred_at=wall, reason=reason)
        self._count("deferred", job, history, example)
        assignment = job.holding.assignment
        if job.key is None and wait >= _SHORTEST_TIER:
            self._copy(job, lambda: assignment.delay(job.message, history, delay_tier(wait)))
        else:
            self._wait_in_place(job, history)

    def park_in_budget(self, job: Job, history: History, example: str = "") -> None:
        """For parking that the handler did not ask for."""
        if self.budget >= 1:
            self.budget -= 1
            self.park(job, history, example)
        elif job.holding.rest(job):
            self._over_budget.append((job, history, example))
            detail = f"so many messages are to be parked ({history.reason}) that parking has been slowed down"
            self._tally.trouble(Reason.PARKING_BUDGET, detail)

    def drop(self, job: Job, reason: Reason) -> None:
        self._count("dropped", job, History(reason=reason))
        job.busy = True
        # Not at once: this may be the first of a key's thousands, each of which would call the next.
        asyncio.get_running_loop().call_soon(job.holding.settle, job)

    def tick(self, now: float, successes: int) -> None:
        earned = _BUDGET_A_SECOND * TICK + _BUDGET_A_SUCCESS * successes
        self.budget = min(
            self.budget + earned, _BUDGET_AT_MOST if successes else max(self.budget, _BUDGET_AT_FIRST)
        )
        if Reason.DISCONNECTED in self._tally.troubles:
            self._disconnected_at = now
        self.attempts.tick(now)
        while self._over_budget and self.budget >= 1:
            job, history, example = self._over_budget.popleft()
            if job in job.holding.held:
                self.park_in_budget(job, history, example)
        if not self._over_budget:
            self._tally.trouble(Reason.PARKING_BUDGET, None)

    def survived(self, job: Job) -> None:
        """A suspect's run is over, and nothing died. Its mark stays stored if it is never settled here."""
        self._survivors[_identity(job)] = True
        if len(self._survivors) > _SURVIVORS_KEPT:
            del self._survivors[next(iter(self._survivors))]

    def forget_released(self) -> None:
        self._over_budget = deque(one for one in self._over_budget if one[0] in one[0].holding.held)

    def _count(self, action: Action, job: Job, history: History, example: str = "") -> None:
        self._tally.add(action, Reason(history.reason), example)
        if self.observer is not None:
            self.observer(action, job.message, history)

    def _wait_in_place(self, job: Job, history: History) -> None:
        async def store() -> None:
            # The message itself is still on the broker, so all that a failure risks is an early retry.
            with suppress(BrokerError):
                await job.holding.assignment.remember(job.message, history)
            if job.holding.rest(job):
                self.resume(job)

        job.history = history
        _spawn(job, store())

    def _ready(self, job: Job) -> None:
        job.timer = None
        history = job.history or NO_HISTORY
        if history.deaths > 1 or history.first_failed:
            job.company = 1
        if history.first_failed:
            job.arrived = self._clock.now()
            job.route.retry(job)
        else:
            job.arrived = self._clock.now() if history.due else job.arrived
            job.route.queue.push(job)

    def unusable(self, job: Job, fault: Fault) -> None:
        if fault.reason is Reason.UNROUTED and job.route.settings.on_unrouted == "skip":
            self.drop(job, fault.reason)
            return
        text, example = (_stored_text(fault.error), describe(fault.error)) if fault.error else ("", "")
        history = (job.history or NO_HISTORY)._replace(reason=fault.reason, error=text)
        self.park_in_budget(job, history, example)

    def _copy(self, job: Job, store: Callable[[], Awaitable[None]]) -> None:
        """Settle the job once `store` has succeeded, however long that takes."""

        async def copy() -> None:
            back_off, refused = TICK, False
            try:
                while True:
                    try:
                        await store()
                    except Exception as error:
                        if job.holding.ending:
                            job.holding.rest(job)
                            return
                        self._refused_copies += not refused
                        refused = True
                        detail = str(error) if isinstance(error, BrokerError) else describe(error)
                        self._tally.trouble(Reason.COPY_REFUSED, detail, by=self)
                    else:
                        job.holding.settle(job)
                        return
                    await asyncio.sleep(back_off * random.uniform(0.5, 1))
                    back_off = min(2 * back_off, _LONGEST_BACK_OFF)
            finally:
                self._refused_copies -= refused
                if refused and not self._refused_copies:
                    self._tally.trouble(Reason.COPY_REFUSED, None, by=self)

        _spawn(job, copy())


def _spawn(job: Job, work: Coroutine[Any, Any, None]) -> None:
    job.busy = True
    task = asyncio.get_running_loop().create_task(work, eager_start=False)
    job.holding.tasks.add(task)
    task.add_done_callback(job.holding.tasks.discard)


def _identity(job: Job) -> Hashable:
    return job.message.id, hash(job.message.body)


def _stored_text(error: BaseException) -> str:
    """For the stored copy, which holds the payload anyway. Never for logs."""
    if isinstance(error, ValidationError):
        problems = error.errors(include_url=False, include_input=False)[:5]
        text = "; ".join(f"{'.'.join(map(str, one['loc'])) or 'body'}: {one['msg']}" for one in problems)
    else:
        try:
            text = str(error)
        except Exception:
            text = ""
    name = type(error).__name__
    return (text if isinstance(error, Park) else f"{name}: {text}" if text else name)[:MAX_TEXT_BYTES]
