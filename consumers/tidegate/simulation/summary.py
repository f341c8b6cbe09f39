"""A result as tables, for the terminal and the report, and as plain data."""

from dataclasses import asdict
from typing import Any, NamedTuple

from tidegate.simulation.results import Result, quantile
from tidegate.text import span_text

LEGEND = (
    "Goodput: successful calls, over the capacity or the work there was if less.",
    "Latency: the median at the dependency, over its unloaded median.",
    "Wait: from publish to finish, for messages that arrived during the run.",
)
_NONE = "-"


class Table(NamedTuple):
    headings: list[str]
    """One that begins with `>` heads a column of numbers."""
    rows: list[list[str]]


def tables(result: Result) -> list[Table]:
    phases = [
        [
            name,
            f"{phase.start}-{phase.end} s",
            f"{phase.capacity:{'.2g' if phase.capacity < 10 else ',.0f'}}/s",
            _NONE if phase.share is None else f"{phase.share:.0%}",
            "never" if phase.reached_after is None else f"{phase.reached_after} s",
            _NONE if phase.latency is None else f"{phase.latency:.2f}x",
            f"{phase.limit:,}",
            phase.level,
        ]
        for name, dependency in result.dependencies.items()
        for phase in dependency.phases
    ]
    sources = [
        [name, f"{one['handled']:,}", f"{one['left']:,}", _wait(one["p50"]), _wait(one["p99"])]
        for name, one in _sources(result).items()
    ]
    headings = [
        "Dependency",
        ">Phase",
        ">Capacity",
        ">Goodput",
        ">90% after",
        ">Latency",
        ">Limit",
        "Top level",
    ]
    return [
        Table(headings, phases),
        Table(["Source", ">Handled", ">Left", ">Wait p50", ">Wait p99"], sources),
    ]


def as_data(result: Result) -> dict[str, Any]:
    dependencies = {
        name: {
            "phases": [asdict(phase) for phase in dependency.phases],
            "seconds": [second._asdict() | {"level": str(second.level)} for second in dependency.seconds],
        }
        for name, dependency in result.dependencies.items()
    }
    return {"dependencies": dependencies, "sources": _sources(result), "ignored": result.ignored}


def _wait(seconds: float | None) -> str:
    return _NONE if seconds is None else span_text(seconds)


def _sources(result: Result) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "handled": source.handled,
            "left": source.backlog[-1],
            "p50": quantile(source.waits, 0.5),
            "p99": quantile(source.waits, 0.99),
            "backlog": source.backlog,
        }
        for name, source in result.sources.items()
    }
