"""Running a planned replay to its end."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from tidegate.errors import BrokerError, TasksCancelled
from tidegate.operations.findings import Kind, explain, kind_of
from tidegate.operations.replay_plan import ReplayPlan, store
from tidegate.operations.throttle import Throttle
from tidegate.operations.wire import Question
from tidegate.overload.policy import Row
from tidegate.runtime.engine import Engine
from tidegate.runtime.intake import Intake
from tidegate.runtime.tally import Action
from tidegate.telemetry.status import status

log = logging.getLogger("tidegate")

_LOOK_EVERY = 0.25


@dataclass(frozen=True)
class ReplayReport:
    name: str
    total: int
    remaining: int
    handled: int = 0
    """In this run, as are the other counts."""
    deferred: int = 0
    parked: int = 0
    dropped: int = 0
    seconds: float = 0.0
    complete: bool = False
    waiting: str = ""
    """What sets its pace, or holds it back."""


async def run(
    engine: Engine, plan: ReplayPlan, rate: float | None, on_progress: Callable[[ReplayReport], None]
) -> ReplayReport:
    wanted, governor = plan.range, engine.governor
    if not plan.resumed or rate not in (None, plan.rate):
        plan = replace(plan, rate=rate)
        await store(engine.broker, plan)
    # Costly messages are put aside for a better time, and a replay might end before that came.
    governor.policy = [row.overlaid(Row(costly="run")) for row in governor.policy]
    intake = engine.prepare(plan.source, is_replay=True)
    Throttle(engine, intake, plan.rate)
    began = engine.clock.now()
    report = ReplayReport(wanted.name, plan.total, plan.total)
    await engine.subscribe(intake, wanted)
    try:
        while not report.complete:
            if engine.workers.torn_down:
                raise TasksCancelled
            report = _counted(await _look(engine, intake, report), intake, engine.clock.now() - began)
            on_progress(report)
            if not report.complete:
                await asyncio.sleep(_LOOK_EVERY)
    except asyncio.CancelledError:
        await intake.revoke(engine.settings.grace)
        last = _counted(report, intake, engine.clock.now() - began)
        on_progress(replace(last, remaining=max(0, last.remaining - (last.handled - report.handled))))
        raise
    try:
        await store(engine.broker, replace(plan, complete=True))
    except BrokerError as error:
        log.warning("The replay is complete, but that could not be recorded: %s", error)
    return report


async def _look(engine: Engine, intake: Intake, report: ReplayReport) -> ReplayReport:
    def held() -> int:
        return len(intake.holding.held) + len(intake.undecoded) if intake.holding else 0

    assert intake.subscription is not None
    holding, held_before, offered = intake.holding, held(), intake.offered
    with suppress(BrokerError):
        backlog = await intake.subscription.backlog()
        if holding is not None and holding is intake.holding and not holding.ending:
            # A message that came and was delayed while the broker was counting is in neither figure.
            quiet = not held_before and not held() and intake.offered == offered
            remaining = backlog + held()
            total = max(report.total, remaining)
            report = replace(report, total=total, remaining=remaining, complete=quiet and not backlog)
    if intake.holding is None and not intake.tally.troubles:
        return replace(report, waiting="Waiting for the broker to hand over the range.")
    finding = explain(engine, status(engine), {}, Question(source=intake.name))
    return replace(report, waiting=finding.text if finding and kind_of(finding) is not Kind.CLEAR else "")


def _counted(report: ReplayReport, intake: Intake, elapsed: float) -> ReplayReport:
    def count(action: Action) -> int:
        return sum(number for (kind, _), number in intake.tally.counts.items() if kind == action)

    return replace(
        report,
        handled=sum(route.handled for route in intake.routes),
        deferred=count("deferred"),
        parked=count("parked"),
        dropped=count("dropped"),
        seconds=elapsed,
    )
