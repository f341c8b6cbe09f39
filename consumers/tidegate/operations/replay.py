"""A replay: planning its range, and running it to the end."""

import asyncio
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Annotated
from urllib.parse import quote

from pydantic import Field

from tidegate.broker import Broker, Replay, Source
from tidegate.clock import running_clock
from tidegate.errors import BrokerError, ConfigError, TidegateError
from tidegate.operations import naming
from tidegate.operations.channel import send
from tidegate.operations.desk import Desk
from tidegate.operations.findings import explain
from tidegate.operations.orders import new_id
from tidegate.operations.throttle import Throttle
from tidegate.operations.times import MomentLike, OffsetsLike, moment, offset_ranges
from tidegate.operations.wire import Name, Question, Seconds, Value
from tidegate.overload.policy import Row
from tidegate.runtime.engine import Engine
from tidegate.runtime.intake import Intake
from tidegate.runtime.tally import Action
from tidegate.telemetry.status import status

log = logging.getLogger("tidegate")

_NAME = re.compile(r"[A-Za-z0-9_-]{1,50}")
_LOOK_EVERY = 0.25
_NOT_WAITING = {"flowing", "idle", "running"}
_Offset = Annotated[int, Field(ge=0, lt=1 << 63)]


class Record(Value):
    """Kept on the fleet channel, so that the name alone resumes a replay. The adapter has the checkpoint."""

    asked: str
    """The range as it was given. `2h` is the same range again, though it is no longer the same time."""
    since: Seconds | None = None
    until: Seconds | None = None
    offsets: dict[_Offset, tuple[_Offset, _Offset]] = Field(default_factory=dict)
    queue: Name | None = None
    total: _Offset
    rate: Annotated[float, Field(gt=0)] | None = None
    complete: bool = False
    """The checkpoint may expire or be deleted afterwards, and the name must not then run it all again."""


@dataclass(frozen=True)
class ReplayPlan:
    source: str
    range: Replay
    total: int
    """Messages in the range. On Kafka these are offsets, of which compaction and transactions leave fewer."""
    resumed: bool
    asked: str
    complete: bool = False
    rate: float | None = None
    """What it last ran with, and keeps unless it is given another."""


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


def _key(source: str, name: str) -> str:
    return f"replay/{quote(source, safe='')}/{name}"


async def plan(
    broker: Broker,
    source: str,
    name: str | None,
    since: MomentLike | None,
    until: MomentLike | None,
    offsets: OffsetsLike | None,
    queue: str | None,
) -> ReplayPlan:
    """Stores nothing."""
    now = running_clock().wall()
    wanted = Replay(
        f"{datetime.fromtimestamp(now, UTC):%Y%m%d-%H%M%S}-{new_id()[:4]}" if name is None else name.strip(),
        None if since is None else moment(since, now, "since"),
        None if until is None else moment(until, now, "until"),
        {} if offsets is None else offset_ranges(offsets),
        None if queue is None else naming.name("queue", queue.strip()),
    )
    if not _NAME.fullmatch(wanted.name):
        raise ConfigError("A replay's name has 1 to 50 ASCII letters, digits, '-' and '_'")
    if wanted.since is not None and wanted.since >= (now if wanted.until is None else wanted.until):
        raise ConfigError(
            f"The range is empty: since is {'in the future' if until is None else 'after until'}"
        )
    parts = {"since": since, "until": until, "offsets": wanted.offsets or None, "queue": wanted.queue}
    asked = " ".join(f"{part}={str(value).strip()}" for part, value in parts.items() if value is not None)
    if name is not None and (record := await _recall(broker, source, wanted.name)):
        if asked and asked != record.asked:
            raise ConfigError(
                f"The replay {wanted.name!r} has another range ({record.asked or 'everything'}). "
                "Leave the range out to resume it, or choose another name"
            )
        ranges = {partition: range(*ends) for partition, ends in record.offsets.items()}
        stored = Replay(wanted.name, record.since, record.until, ranges, record.queue)
        return ReplayPlan(source, stored, record.total, True, record.asked, record.complete, record.rate)
    if name is not None and not asked:
        # A mistyped name, or one whose replay stopped before it was stored, must not run everything.
        raise ConfigError(
            f"There is no replay {wanted.name!r} of {source!r} to resume. "
            "To begin one, give its range; until 'now' takes all that the broker keeps"
        )
    total = await broker.count(Source(source, replay=wanted))
    return ReplayPlan(source, wanted, total, resumed=False, asked=asked)


async def _recall(broker: Broker, source: str, name: str) -> Record | None:
    key = _key(source, name)
    async with Desk.open(broker, key) as desk:
        if desk.kept[key] is None:
            return None
        if (record := Record.unpack(desk.kept[key])) is None:
            raise ConfigError(f"The record of the replay {name!r} is damaged or newer. Choose another name")
        for answer in () if record.complete else (await desk.ask(about=Question(source=source))).answers:
            if answer.replay == name and answer.finding:
                raise TidegateError(f"The replay {name!r} is running already, as {answer.worker!r}")
        return record


async def run(
    engine: Engine, plan: ReplayPlan, rate: float | None, on_progress: Callable[[ReplayReport], None]
) -> ReplayReport:
    wanted, governor = plan.range, engine.governor
    if not plan.resumed or rate not in (None, plan.rate):
        plan = replace(plan, rate=rate)
        await _record(engine.broker, plan)
    # Costly messages are put aside for a better time, and a replay might end before that came.
    governor.policy = [row.overlaid(Row(costly="run")) for row in governor.policy]
    intake = engine.prepare(plan.source, is_replay=True)
    Throttle(engine, intake, plan.rate)
    began = engine.clock.now()
    report = ReplayReport(wanted.name, plan.total, plan.total)
    await engine.subscribe(intake, wanted)
    try:
        while not report.complete:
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
        await _record(engine.broker, replace(plan, complete=True))
    except BrokerError as error:
        log.warning("The replay is complete, but that could not be recorded: %s", error)
    return report


async def _record(broker: Broker, plan: ReplayPlan) -> None:
    wanted = plan.range
    record = Record(
        asked=plan.asked,
        since=wanted.since,
        until=wanted.until,
        offsets={partition: (span.start, span.stop) for partition, span in wanted.offsets.items()},
        queue=wanted.queue,
        total=plan.total,
        rate=plan.rate,
        complete=plan.complete,
    )
    await send(broker, _key(plan.source, wanted.name), record.pack(), keep=True)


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
    return replace(report, waiting=finding.text if finding and finding.reason not in _NOT_WAITING else "")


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
