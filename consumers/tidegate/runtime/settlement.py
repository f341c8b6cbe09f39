"""What becomes of a message that was not handled: a wait, a delayed copy or parking."""

import asyncio
import random
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import ValidationError

from tidegate.broker import DELAY_TIERS, delay_tier
from tidegate.clock import Clock
from tidegate.dependencies.breaker import Breaker
from tidegate.dependencies.calls import TICK
from tidegate.errors import BrokerError, describe
from tidegate.history import MAX_TEXT_BYTES, NO_HISTORY, History
from tidegate.message import Message
from tidegate.outcomes import Defer, Invalid, Overloaded, Park, Refused
from tidegate.reasons import Reason
from tidegate.retry import Retry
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
# uvloop rounds a timer to the nearest millisecond, and a retry is never early.
_TIMER_SLACK = 0.001


Observer = Callable[[Action, Message, History], None]


class Fault(NamedTuple):
    """Stands in for the body of a message that was found unusable on arrival."""

    reason: Reason
    error: BaseException | None = None


class _Verdict(NamedTuple):
    job: Job
    history: History
    example: str
    failed_at: float = 0.0
    wait: float | None = None
    """Before the next attempt, if there is to be one."""


class Settlement:
    def __init__(self, tally: Tally, clock: Clock) -> None:
        self.budget: float = _BUDGET_AT_FIRST
        self.observer: Observer | None = None
        self._tally = tally
        self._clock = clock
        self.doubted: list[_Verdict] = []
        """Failures that will be charged, unless an outage turns out to have begun."""
        self._over_budget: deque[_Verdict] = deque()
        self._refused_copies = 0
        self._survivors: dict[Hashable, bool] = {}

    def failed(self, job: Job, error: BaseException) -> None:
        """The handler raised `error`, or timed out."""
        # Whatever happened, it did not kill the process.
        history = (job.history or NO_HISTORY)._replace(deaths=0, deaths_alone=0)
        if isinstance(error, Park):
            self.park(job, history._replace(reason=Reason.REJECTED, error=_text(error)), describe(error))
        elif isinstance(error, Invalid):
            self._unusable(job, Fault(Reason.INVALID, error.__cause__))
        elif isinstance(error, Defer):
            self._defer(job, history, Reason.REQUESTED, error.after)
        elif isinstance(error, Overloaded):
            reason = Reason.REFUSED if isinstance(error, Refused) else Reason.OVERLOADED
            self._defer(job, history, reason, _soon() if error.retry_after is None else error.retry_after)
        else:
            self._charge(job, history, error)

    def resume(self, job: Job) -> None:
        """A job with a history has become the head of its key."""
        history, wall = job.history or NO_HISTORY, self._clock.wall()
        if history.deferred_at > wall + _SHORTEST_TIER:
            # This clock has gone back, or the other host's is fast. The whole wait is the most that is left.
            history = history._replace(due=history.due - history.deferred_at + wall, deferred_at=wall)
        if history.deaths and self._survivors.pop(_identity(job), False):
            # It stays a suspect, so that its stored mark is overwritten before it runs.
            history = history._replace(deaths=1, deaths_alone=0)
        job.history, wait = history, history.due - wall
        if type(job.body) is Fault:
            self._unusable(job, job.body)
        elif history.deaths_alone >= 2:
            self._park_in_budget(_Verdict(job, history._replace(reason=Reason.CRASH), ""))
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
        doubted, self.doubted = self.doubted, []
        for verdict in doubted:
            self._review(verdict, now)
        while self._over_budget and self.budget >= 1:
            verdict = self._over_budget.popleft()
            if verdict.job in verdict.job.holding.held:
                self._park_in_budget(verdict)
        if not self._over_budget:
            self._tally.trouble(Reason.PARKING_BUDGET, None)

    def survived(self, job: Job) -> None:
        """A suspect's assignment ended while it ran. Its mark may stay stored, but nothing died."""
        self._survivors[_identity(job)] = True
        if len(self._survivors) > _SURVIVORS_KEPT:
            del self._survivors[next(iter(self._survivors))]

    def forget_released(self) -> None:
        self._over_budget = deque(one for one in self._over_budget if one.job in one.job.holding.held)

    def _count(self, action: Action, job: Job, history: History, example: str = "") -> None:
        self._tally.add(action, Reason(history.reason), example)
        if self.observer is not None:
            self.observer(action, job.message, history)

    def _ready(self, job: Job) -> None:
        job.timer = None
        history = job.history or NO_HISTORY
        if history.deaths > 1 or history.first_failed:
            job.company = 1
        if history.first_failed:
            job.arrived = self._clock.now()
            job.route.retry(job)
        elif history.due:
            job.route.queue.push_front(job)
        else:
            job.route.queue.push(job)

    def _charge(self, job: Job, history: History, error: BaseException) -> None:
        now, wall, blame = self._clock.now(), self._clock.wall(), job.route.blame
        reason = Reason.TIMEOUT if isinstance(error, TimeoutError) else Reason.ERROR
        history = blame.refunded(job, history)
        history = history._replace(first_failed=history.first_failed or wall, error=_text(error))
        if blame.in_outage(job, now):
            self._defer(job, history, Reason.OUTAGE, _SHORTEST_TIER + _soon(), describe(error))
            return
        charged = history._replace(
            attempts=history.attempts + 1, spent=history.spent + job.queue.cost, last_charged=wall
        )
        try:
            decision = job.route.handler.retry.decide(error, charged.attempts, charged.spent)
        except Exception as broken:
            self._tally.trouble(Reason.ERROR, f"its Retry raised {describe(broken)}, so the default is used")
            decision = Retry().decide(error, charged.attempts, charged.spent)
        if isinstance(decision, Reason):
            self._review(_Verdict(job, charged._replace(reason=decision), describe(error), now), now)
        else:
            charged = charged._replace(spent=charged.spent + decision, reason=reason)
            self._review(_Verdict(job, charged, describe(error), now, decision), now)

    def _review(self, verdict: _Verdict, now: float) -> None:
        """Store a charge, or park for it, once the failure is unlikely to have been the start of an outage.

        Other workers could not refund it, and parking cannot be taken back.
        """
        job, history, example, failed_at, wait = verdict
        blame, elapsed = job.route.blame, now - failed_at
        failures, window = blame.failures(job), Breaker.window(job.route.mean_time)
        if wait is None:
            patience = 2 * window
        else:
            patience = 0 if wait < _SHORTEST_TIER else min(wait, window + TICK) if failures > 1 else TICK
        if blame.in_outage(job, failed_at):
            self._defer(job, blame.refunded(job, history), Reason.OUTAGE, _SHORTEST_TIER + _soon(), example)
        elif failures and elapsed < patience:
            self.doubted.append(verdict)
        elif wait is None:
            self._park_in_budget(verdict)
        else:
            self._defer(job, history, Reason(history.reason), max(0.0, wait - elapsed), example)

    def _unusable(self, job: Job, fault: Fault) -> None:
        if fault.reason is Reason.UNROUTED and job.route.settings.on_unrouted == "skip":
            self.drop(job, fault.reason)
            return
        text, example = (_text(fault.error), describe(fault.error)) if fault.error else ("", "")
        history = (job.history or NO_HISTORY)._replace(reason=fault.reason, error=text)
        self._park_in_budget(_Verdict(job, history, example))

    def _park_in_budget(self, verdict: _Verdict) -> None:
        if self.budget >= 1:
            self.budget -= 1
            self.park(verdict.job, verdict.history, verdict.example)
        elif verdict.job.holding.rest(verdict.job):
            self._over_budget.append(verdict)
            detail = f"so many messages are {verdict.history.reason} that parking them has been slowed down"
            self._tally.trouble(Reason.PARKING_BUDGET, detail)

    def _defer(self, job: Job, history: History, reason: Reason, wait: float, example: str = "") -> None:
        wall = self._clock.wall()
        history = job.history = history._replace(due=wall + wait, deferred_at=wall, reason=reason)
        self._count("deferred", job, history, example)
        assignment = job.holding.assignment
        if job.key is None and wait >= _SHORTEST_TIER:
            self._copy(job, lambda: assignment.delay(job.message, history, delay_tier(wait)))
            return

        async def wait_in_place() -> None:
            # The message itself is still on the broker, so all that a failure risks is an early retry.
            with suppress(BrokerError):
                await assignment.remember(job.message, history)
            if job.holding.rest(job):
                self.resume(job)

        _spawn(job, wait_in_place())

    def _copy(self, job: Job, store: Callable[[], Awaitable[None]]) -> None:
        """Settle the job once `store` has succeeded, however long that takes."""

        async def copy() -> None:
            back_off, refused = TICK, False
            try:
                while True:
                    try:
                        await store()
                        job.holding.settle(job)
                        return
                    except BrokerError as error:
                        if job.holding.ending:
                            job.holding.rest(job)
                            return
                        self._refused_copies += not refused
                        refused = True
                        self._tally.trouble(Reason.COPY_REFUSED, str(error))
                    await asyncio.sleep(back_off * random.uniform(0.5, 1))
                    back_off = min(2 * back_off, _LONGEST_BACK_OFF)
            finally:
                self._refused_copies -= refused
                if refused and not self._refused_copies:
                    self._tally.trouble(Reason.COPY_REFUSED, None)

        _spawn(job, copy())


def _spawn(job: Job, work: Coroutine[Any, Any, None]) -> None:
    job.busy = True
    task = asyncio.get_running_loop().create_task(work)
    job.holding.tasks.add(task)
    task.add_done_callback(job.holding.tasks.discard)


def _identity(job: Job) -> Hashable:
    return job.message.id, hash(job.message.body)


def _soon() -> float:
    return random.uniform(0.5, 1.0)


def _text(error: BaseException) -> str:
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
