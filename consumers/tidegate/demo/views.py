"""The demo as a live view, as plain lines, and as a final comparison."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.table import Table
from rich.text import Text

from tidegate.demo import story
from tidegate.demo.consumers import MAX_CONCURRENCY, RETRY_AFTER
from tidegate.demo.play import FRAME, UNPROTECTED, Frame
from tidegate.demo.score import Result
from tidegate.overload.levels import Level
from tidegate.telemetry.snapshot import DependencyStatus, SourceStatus
from tidegate.text import span_text

_LEVEL_COLOURS = ("green", "yellow", "dark_orange", "red", "magenta")
_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.:-=+*#"
_CAPACITY = story.SLOTS / story.CALL_TIME
_LONG_WAIT = 8.0
_LABELS, _FIGURES, _GAP = 20, 9, 2
_MARKS = ((story.FLOOD_AT, "|flood"), (story.SLOW_FROM, "|slow"), (story.SLOW_UNTIL, "|healthy again"))
_FRAMES = round(story.LENGTH / FRAME)
_LOG_LINES = 3


class _Chart(NamedTuple):
    label: str
    value: Callable[[Frame], float]
    top: float
    figure: Callable[[float], str]
    colour: str
    """Empty for the colour of the level."""


def _database(frame: Frame) -> DependencyStatus:
    return frame.status.dependencies[0]


def _state(source: SourceStatus) -> str:
    handler = source.handlers[0]
    return "paused" if handler.paused else "reduced" if handler.reduced else "running"


def _wait(name: str, colour: str) -> _Chart:
    return _Chart(f"  {name}", lambda frame: frame.waits[name], _LONG_WAIT, span_text, colour)


_ENGINE = (
    _Chart("Database call time", lambda f: _database(f).latency, story.TIMEOUT / 2, span_text, "blue"),
    _Chart("Level", lambda f: _database(f).level, Level.CRITICAL, lambda level: str(Level(int(level))), ""),
    _Chart("Concurrency limit", lambda f: _database(f).limit, MAX_CONCURRENCY, "{:.0f}".format, "blue"),
    _Chart("Payments handled", lambda f: f.status.sources[0].rate, _CAPACITY, "{:.0f}/s".format, "cyan"),
    _Chart("Reports handled", lambda f: f.status.sources[1].rate, _CAPACITY, "{:.0f}/s".format, "cyan"),
)
_WAITS = (_wait("Tidegate", "green"), *(_wait(name, "red") for name in UNPROTECTED))


class LiveView:
    """Fits 80 columns and 24 rows."""

    def __init__(self, frames: Sequence[Frame]) -> None:
        self._frames = frames

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        frame = self._frames[-1]
        title = Text.assemble(
            (f"{frame.at:2.0f}/{story.LENGTH:.0f} s  ", "dim"), (story.chapter(frame.at), "bold")
        )
        lines = [title, self._marks(options), *(self._chart(chart, options) for chart in _ENGINE), Text()]
        lines += [Text("A quiet tenant waits"), *(self._chart(chart, options) for chart in _WAITS), Text()]
        log = [Text(log_line(*line), "dim") for one in self._frames for line in one.log][-_LOG_LINES:]
        for line in lines:
            line.truncate(options.max_width, overflow="crop")
        yield Group(*lines, _sources(frame), Text(), *log)

    def _marks(self, options: ConsoleOptions) -> Text:
        line = ""
        for at, mark in _MARKS:
            if at <= self._frames[-1].at:
                column = _LABELS + _FIGURES + _GAP + int(at / story.LENGTH * _width(options))
                line = line[:column].ljust(column) + mark
        return Text(line, "dim")

    def _chart(self, chart: _Chart, options: ConsoleOptions) -> Text:
        bars, width = _ASCII_BARS if options.ascii_only else _BARS, _width(options)
        line = Text(chart.label.ljust(_LABELS))
        line.append(f"{chart.figure(chart.value(self._frames[-1])):>{_FIGURES}}" + " " * _GAP, "bold")
        for column in range(width):
            if frames := self._frames[1 + column * _FRAMES // width : 1 + (column + 1) * _FRAMES // width]:
                value = max(map(chart.value, frames))
                height = min(len(bars) - 1, math.floor(value / chart.top * len(bars)))
                line.append(bars[height], chart.colour or _LEVEL_COLOURS[int(value)])
        return line


def _width(options: ConsoleOptions) -> int:
    """Of a chart: a column for each frame, if there is room."""
    return max(1, min(_FRAMES, options.max_width - _LABELS - _FIGURES - _GAP))


def _sources(frame: Frame) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in "Source", "Priority", "State":
        table.add_column(heading, overflow="fold")
    for heading in "Backlog", "Set aside", "Read-ahead", "Handled":
        table.add_column(heading, justify="right", overflow="fold")
    for source in frame.status.sources:
        state = Text(_state(source), "green" if _state(source) == "running" else "bold yellow")
        counts = frame.backlogs[source.name], source.set_aside, source.read_ahead, source.handled
        table.add_row(source.name, source.handlers[0].priority, state, *(f"{count:,}" for count in counts))
    return table


def log_line(at: float, text: str) -> str:
    return f"{at:4.1f} s  {text}"


def plain_line(frame: Frame) -> str:
    database = _database(frame)
    sources = "; ".join(
        f"{one.name} {_state(one)}, {one.rate:.0f}/s, {frame.backlogs[one.name]:,} left"
        for one in frame.status.sources
    )
    wait = span_text(frame.waits["Tidegate"])
    return log_line(
        frame.at, f"{database.level}, limit {database.limit}; {sources}; quiet tenants wait {wait}"
    )


def comparison(results: Sequence[Result]) -> Group:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(f"Measured over {story.LENGTH:.0f} s", overflow="fold")
    for result in results:
        table.add_column(
            result.name, justify="right", overflow="fold", style="bold" if result is results[0] else ""
        )

    def done(kind: str) -> list[str]:
        return [f"{one.done_at[kind]:.1f} s" if kind in one.done_at else "not yet" for one in results]

    table.add_row("Quiet tenants' wait, median", *(span_text(one.quiet_median) for one in results))
    table.add_row("Quiet tenants' wait, p99", *(span_text(one.quiet_p99) for one in results))
    table.add_row("Database calls that timed out", *(f"{one.timeouts:,}" for one in results))
    table.add_row("Noisy tenant finished at", *done(story.NOISY))
    table.add_row("Reports finished at", *done("reports"))
    table.add_row(f"Messages finished, of {results[0].sent:,}", *(f"{one.finished:,}" for one in results))
    same, tuned = UNPROTECTED.values()
    note = (
        f"All three ran just now on the same messages, with the same handler and {story.TIMEOUT:g} s "
        f"timeout, each against its own modelled database of {story.SLOTS} slots. The other two take each "
        f"topic in order, and retry after {RETRY_AFTER:g} s. Unprotected makes {same} calls at once for each "
        f"topic, which adds up to Tidegate's max_concurrency. Hand-tuned knows the database, and makes "
        f"{tuned}."
    )
    return Group(Text(), table, Text(), Text(note, "dim"))
