"""Long commands: showing how far they are, and stopping them cleanly."""

import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any
lazy import asyncio

lazy from rich.console import Group
lazy from rich.live import Live
lazy from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
lazy from rich.text import Text

from tidegate.cli.output import console, say
from tidegate.text import inert
lazy from tidegate.runtime.shutdown import on_first_signal

INTERRUPTED = 130
_LINE_EVERY = 10.0


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int, str], None]]:
    """Yields `show(done, total, note)`. Without a terminal, it prints a line every 10 s."""
    screen = console(stderr=True)
    figures = TextColumn("{task.completed:,}/{task.total:,}  {task.fields[rate]}/s", markup=False)
    bar = Progress(BarColumn(), figures, TimeRemainingColumn(), console=screen, speed_estimate_period=10)
    said_at = time.monotonic()

    def show(done: int, total: int, note: str) -> None:
        nonlocal said_at
        if not bar.tasks:
            bar.add_task("", total=total, completed=done, rate="0")
        (task,) = bar.tasks
        if not task.completed:
            # What an earlier run did must not count as this one's speed.
            bar.reset(task.id, completed=done)
        rate = f"{task.speed or 0:,.0f}"
        bar.update(task.id, completed=done, total=total, rate=rate)
        if screen.is_terminal:
            live.update(Group(bar, Text(inert(note), "dim")))
        elif time.monotonic() - said_at >= _LINE_EVERY:
            said_at = time.monotonic()
            left = "" if task.time_remaining is None else f", {task.time_remaining:,.0f} s left"
            say(f"{label}: {done:,} of {total:,}, {rate}/s{left}. {note}".rstrip(), aside=True)

    live = Live(console=screen, transient=True, redirect_stdout=False)
    if screen.is_terminal:
        with live:
            yield show
    else:
        yield show


async def interruptibly[T](work: Coroutine[Any, Any, T]) -> T | None:
    """Ctrl-C and SIGTERM cancel it and wait for its clean-up, and it returns `None`. A second one kills."""
    task = asyncio.ensure_future(work)
    with on_first_signal(task.cancel):
        await asyncio.wait([task])
    return None if task.cancelled() else task.result()
