"""Charging a failure to its message, unless an outage explains it."""

import logging
import math
import random
from typing import NamedTuple

from tidegate.broker import DELAY_TIERS
from tidegate.clock import Clock
from tidegate.dependencies.breaker import Breaker
from tidegate.dependencies.calls import TICK
from tidegate.errors import describe
from tidegate.history import History
from tidegate.reasons import Reason
from tidegate.retry import Retry
from tidegate.scheduling.job import Job
lazy from tidegate.runtime.settlement import Settlement

log = logging.getLogger("tidegate")

_LOG_EVERY = 10.0


class _Charge(NamedTuple):
    job: Job
    history: History
    uncharged: History
    example: str
    failed_at: float
    wait: float | None
    """Before the next attempt, if there is to be one."""


class Attempts:
    def __init__(self, settlement: Settlement, clock: Clock) -> None:
        self.doubted: list[_Charge] = []
        """Failures that will be charged, unless an outage turns out to have begun."""
        self._settlement = settlement
        self._logged_at = -math.inf
        self._clock = clock

    def charge(self, job: Job, history: History, error: BaseException, started: float) -> None:
        now, wall, blame = self._clock.now(), self._clock.wall(), job.route.blame
        history = blame.refunded(job, history)._replace(first_failed=history.first_failed or wall)
        # A lost broker fails `app.publish`, and stops the other calls that would show an outage.
        if blame.in_outage(job, now) or self._settlement.disconnected_since(started):
            self._excuse(job, history, describe(error))
            return
        attempts, spent = history.attempts + 1, history.spent + job.queue.cost
        try:
            decision = job.route.handler.retry.decide(error, attempts, spent)
        except Exception as broken:
            if now - self._logged_at >= _LOG_EVERY:
                self._logged_at, name = now, job.route.handler.name
                log.error("The Retry of %r raised %s, so the default is used", name, describe(broken))
            decision = Retry().decide(error, attempts, spent)
        if isinstance(decision, Reason):
            reason, wait = decision, None
        else:
            reason, wait = Reason.TIMEOUT if isinstance(error, TimeoutError) else Reason.ERROR, decision
        charged = history._replace(
            attempts=attempts, spent=spent + (wait or 0), last_charged=wall, reason=reason
        )
        self._review(_Charge(job, charged, history, describe(error), now, wait), now)

    def tick(self, now: float) -> None:
        doubted, self.doubted = self.doubted, []
        for charge in doubted:
            self._review(charge, now)

    def _review(self, charge: _Charge, now: float) -> None:
        """Store a charge, or park for it, once the failure is unlikely to have been the start of an outage.

        Other workers could not refund it, and parking cannot be taken back.
        """
        job, history, uncharged, example, failed_at, wait = charge
        blame, elapsed = job.route.blame, now - failed_at
        failures, window = blame.failures(job), Breaker.window(job.route.mean_time)
        if wait is None:
            patience = 2 * window
        elif wait < DELAY_TIERS[1]:
            patience = 0
        else:
            patience = min(wait, window + TICK) if failures > 1 else TICK
        if blame.in_outage(job, failed_at):
            self._excuse(job, blame.refunded(job, history), example)
        elif self._settlement.disconnected_since(failed_at):
            self._excuse(job, uncharged, example)
        elif failures and elapsed < patience:
            self.doubted.append(charge)
        elif wait is None:
            self._settlement.park_in_budget(job, history, example)
        else:
            self._settlement.defer(job, history, Reason(history.reason), max(0.0, wait - elapsed), example)

    def _excuse(self, job: Job, history: History, example: str) -> None:
        # Long enough to go to a delay tier, so that probes work their way past a run of bad messages.
        self._settlement.defer(job, history, Reason.OUTAGE, DELAY_TIERS[1] + soon(), example)


def soon() -> float:
    return random.uniform(0.5, 1.0)
