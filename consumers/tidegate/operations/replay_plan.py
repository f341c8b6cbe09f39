"""Planning a replay: its range, and the record by which its name resumes it."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated
from urllib.parse import quote

from pydantic import Field

from tidegate.broker import Broker, Replay, Source
from tidegate.clock import running_clock
from tidegate.errors import ConfigError, TidegateError
from tidegate.operations import naming
from tidegate.operations.channel import send
from tidegate.operations.desk import Desk
from tidegate.operations.orders import new_id
from tidegate.operations.times import MomentLike, OffsetsLike, moment, offset_ranges
from tidegate.operations.wire import Name, Question, Seconds, Value

_NAME = re.compile(r"[A-Za-z0-9_-]{1,50}")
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


async def store(broker: Broker, plan: ReplayPlan) -> None:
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
