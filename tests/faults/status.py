"""A worker's view of itself, which it keeps in a file."""

import asyncio
import contextlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from tidegate import BrokerError
from tidegate.telemetry.metrics import Collector

TICK = 0.1


class Status(NamedTuple):
    ticks: int = 0
    assigned: bool = False
    held: int = 0
    in_flight: int = 0
    paused: bool = False
    blocked: bool = False
    breaker_open: bool = False
    level: int = 0
    troubles: Sequence[str] = ()
    lanes: int = 0
    backlog: int | None = None
    """Only while the switch `scrape` is on, because asking is traffic that a worker might not make."""
    metrics: Mapping[str, float] = {}
    """The same. Each series is named by its metric and the values of its labels."""
    negative: Sequence[str] = ()
    """The series that were ever below 0."""
    tasks: int = 0
    blocks: int = 0
    """Python's live allocations."""
    rss: int = 0
    most_held: int = 0
    most_bytes: int = 0
    most_lanes: int = 0
    most_rss: int = 0
    first_rss: int = 0

    def __repr__(self):
        return repr({name: value for name, value in self._asdict().items() if value and name != "metrics"})

    @classmethod
    def read(cls, folder, pid):
        try:
            return cls(*json.loads((folder / f"status-{pid}").read_text()))
        except FileNotFoundError:
            return cls()

    def write(self):
        draft = Path(f"draft-{os.getpid()}")
        draft.write_text(json.dumps(self))
        draft.replace(f"status-{os.getpid()}")


async def report(app, scraping):
    status, process, collector = Status(), psutil.Process(), Collector(app)
    while True:
        await asyncio.sleep(TICK)
        if app.engine is None or not app.engine.intakes:
            continue
        (intake,), (route,) = app.engine.intakes.values(), app.engine.routes
        backlog, metrics = None, {}
        if scraping() and intake.subscription is not None:
            with contextlib.suppress(BrokerError):
                backlog = await intake.subscription.backlog()
            samples = [sample for family in collector.collect() for sample in family.samples]
            metrics = {" ".join([each.name, *each.labels.values()]): each.value for each in samples}
        holding, rss = intake.holding, process.memory_info().rss
        held, lanes = (len(holding.held), len(holding.assignment.lanes)) if holding else (0, 0)
        status = Status(
            ticks=status.ticks + 1,
            assigned=holding is not None,
            held=held,
            in_flight=sum(bulkhead.in_flight for bulkhead in route.bulkheads),
            paused=route.paused is not None,
            blocked=app.engine.broker.blocked,
            breaker_open=bool(route.blame.open) or any(each.breaker.is_open for each in route.bulkheads),
            level=int(app.level),
            troubles=tuple(intake.tally.troubles),
            lanes=lanes,
            backlog=backlog,
            metrics=metrics,
            negative=sorted({*status.negative, *(name for name, value in metrics.items() if value < 0)}),
            tasks=len(asyncio.all_tasks()),
            blocks=sys.getallocatedblocks(),
            rss=rss,
            most_held=max(status.most_held, held),
            most_bytes=max(status.most_bytes, holding.bytes if holding else 0),
            most_lanes=max(status.most_lanes, lanes),
            most_rss=max(status.most_rss, rss),
            first_rss=status.first_rss or rss,
        )
        status.write()
