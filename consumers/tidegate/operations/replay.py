"""Running a planned replay to its end."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from tidegate.errors import BrokerError, TasksCancelled
from tidegate.operations.findings import IDLE, Kind, explain, kind_of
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
    # On a slow link the broker's count comes behind the messages, and progress must not wait for it.
    counting = asyncio.create_task(_recounted(intake, report, 0), eager_start=False)
    try:
        while not report.complete:
            await asyncio.wait([counting], timeout=2 * _LOOK_EVERY)
            if engine.workers.torn_down:
                raise TasksCancelled
            elapsed = engine.clock.now() - began
            if counting.done():
                report = _counted(counting.result(), intake, elapsed)
                counting = asyncio.create_task(_recounted(intake, report, _LOOK_EVERY), eager_start=False)
            else:
                report = _estimated(report, intake, elapsed)
            report = replace(report, waiting=_waiting(engine, intake, plan, report))
            on_progress(report)
    except asyncio.CancelledError:
        await intake.revoke(engine.settings.grace)
        on_progress(_estimated(report, intake, engine.clock.now() - began))
        raise
    finally:
        counting.cancel()
    try:
        await store(engine.broker, replace(plan, complete=True))
    except BrokerError as error:
        log.warning("The replay is complete, but that could not be recorded: %s", error)
    return report


async def _recounted(intake: Intake, report: ReplayReport, after: float) -> ReplayReport:
    def held() -> int:
        return len(intake.holding.held) + len(intake.undecoded) if intake.holding else 0

    await asyncio.sleep(after)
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
    return report


def _waiting(engine: Engine, intake: Intake, plan: ReplayPlan, report: ReplayReport) -> str:
    if intake.holding is None and not intake.tally.troubles:
        return "Waiting for the broker to hand over the range."
    finding = explain(engine, status(engine), {}, Question(source=intake.name))
    none_delayed = not (plan.resumed or report.deferred)
    if finding and finding.reason in ("delayed", IDLE) and none_delayed and report.remaining:
        return "Waiting for messages to arrive from the broker."
    return finding.text if finding and kind_of(finding) is not Kind.CLEAR else ""


def _estimated(report: ReplayReport, intake: Intake, elapsed: float) -> ReplayReport:
    """With what was handled since `report` taken off the broker's last count."""
    later = _counted(report, intake, elapsed)
    return replace(later, remaining=max(0, report.remaining - (later.handled - report.handled)))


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
