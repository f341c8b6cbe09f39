"""Plays the story to all the consumers at once, each with a database of its own."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import NamedTuple

from tidegate.clock import running_clock
from tidegate.demo import story
from tidegate.demo.consumers import MAX_CONCURRENCY, SOURCES, protected, unprotected
from tidegate.demo.score import Result, Score
from tidegate.telemetry.snapshot import Status
from tidegate.telemetry.status import status
from tidegate_memory import Memory

FRAME = 0.5
UNPROTECTED = {"Unprotected": MAX_CONCURRENCY // len(SOURCES), "Hand-tuned": story.SLOTS}
"""The calls at once for each source: Tidegate's ceiling shared out, and just enough to fill the database."""


class Frame(NamedTuple):
    at: float
    status: Status
    backlogs: dict[str, int]
    waits: dict[str, float]
    """For each consumer, the longest wait of a quiet tenant since the last frame."""
    log: list[tuple[float, str]]
    """What Tidegate logged since the last frame, and when."""


async def play(on_frame: Callable[[Frame], None]) -> list[Result]:
    """Tidegate's result comes first."""
    clock, works, broker = running_clock(), story.arrivals(), Memory()
    began = clock.now()

    def now() -> float:
        return clock.now() - began

    scores = [Score(name, now) for name in ("Tidegate", *UNPROTECTED)]
    app = protected(scores[0], works)
    async with AsyncExitStack() as stack:
        log = stack.enter_context(_logged(now))
        others = [
            await stack.enter_async_context(unprotected(one, UNPROTECTED[one.name])) for one in scores[1:]
        ]
        await stack.enter_async_context(app.running(broker=broker))
        assert app.engine is not None
        began, coming, frames = clock.now(), deque(works), 0
        log.clear()
        for step in range(round(story.LENGTH * story.QUIET_RATE) + 1):
            at = step / story.QUIET_RATE
            await asyncio.sleep(at - now())
            for score in scores:
                score.database.advance(story.database(at), 0)
            while coming and coming[0].at <= at:
                work = coming.popleft()
                for score in scores:
                    score.sent(work)
                broker.append(work.source, b"%d" % work.number, headers=[("tenant", work.tenant.encode())])
                for send in others:
                    send(work)
            if at >= frames * FRAME:
                frames += 1
                backlogs = {source: broker.unsettled(source, "demo") for source in SOURCES}
                waits = {score.name: score.recent_wait() for score in scores}
                on_frame(Frame(at, status(app.engine), backlogs, waits, log.copy()))
                log.clear()
        return [score.result() for score in scores]


@contextmanager
def _logged(now: Callable[[], float]) -> Iterator[list[tuple[float, str]]]:
    lines: list[tuple[float, str]] = []

    class Keep(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            lines.append((now(), record.getMessage()))

    logger, handler = logging.getLogger("tidegate"), Keep()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
