"""Line plots over a common time axis, as one SVG image that needs no script or style sheet."""

import math
from collections.abc import Callable, Sequence
from html import escape
from statistics import fmean
from typing import NamedTuple

from tidegate.overload.levels import Level
from tidegate.simulation.results import DependencyResult, Result
from tidegate.text import span_text

_WIDTH, _LEFT, _RIGHT = 900, 84, 24
_HEAD, _BODY, _FOOT = 34, 104, 22
_POINTS = 400
"""About one for every two pixels."""
_BLUE = "#1565c0"
_GREY = "#6b7280"


class Line(NamedTuple):
    name: str
    values: Sequence[float | None]
    """One a second."""
    reference: bool = False


class Plot(NamedTuple):
    title: str
    lines: list[Line]
    label: Callable[[float], str] = lambda value: f"{value:,.10g}"
    ticks: Sequence[float] = ()
    merge: Callable[[list[float]], float] = fmean


def dependency_plots(result: DependencyResult) -> list[Plot]:
    capacity, goodput, _, limit, level, latency, unloaded = zip(*result.seconds, strict=True)
    return [
        Plot("Goodput, calls a second", [Line("goodput", goodput), Line("capacity", capacity, True)]),
        Plot("Concurrency limit", [Line("", limit)]),
        Plot(
            "Median latency at the dependency",
            [Line("latency", latency), Line("unloaded", unloaded, True)],
            lambda value: span_text(value) if value else "0",
        ),
        Plot("Level", [Line("", level)], lambda value: str(Level(int(value))), list(Level), max),
    ]


def backlog_plots(result: Result) -> list[Plot]:
    return [
        Plot(f"Messages waiting in {name}", [Line("", one.backlog)]) for name, one in result.sources.items()
    ]


def svg(plots: Sequence[Plot]) -> str:
    step = _HEAD + _BODY + _FOOT
    panels = [f'<g transform="translate(0 {at * step})">{_panel(plot)}</g>' for at, plot in enumerate(plots)]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {step * len(plots)}" role="img" '
        f'font-family="system-ui, sans-serif" font-size="12" fill="{_GREY}">'
        f"<title>{escape('; '.join(plot.title for plot in plots))}</title>"
        f'<rect width="100%" height="100%" fill="#fff"/>\n' + "\n".join(panels) + "\n</svg>\n"
    )


def _panel(plot: Plot) -> str:
    length = len(plot.lines[0].values)
    lines = [_points(line.values, plot.merge) for line in plot.lines]
    ticks = plot.ticks or _ticks(max((value for line in lines for _, value in line), default=0), 4)

    def x(second: float) -> str:
        return f"{_LEFT + second / length * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def y(value: float) -> str:
        return f"{_HEAD + _BODY * (1 - value / ticks[-1]):.1f}"

    parts = [
        f'<text x="{_LEFT}" y="22" font-size="14" font-weight="600" fill="#111">{escape(plot.title)}</text>'
    ]
    for tick in ticks:
        parts.append(f'<path d="M{x(0)} {y(tick)}H{x(length)}" stroke="#e5e7eb"/>')
        parts.append(
            f'<text x="{_LEFT - 8}" y="{y(tick)}" dy="4" text-anchor="end">{plot.label(tick)}</text>'
        )
    for tick in _ticks(length, 10):
        if tick <= length:
            parts.append(f'<text x="{x(tick)}" y="{y(0)}" dy="17" text-anchor="middle">{tick:,g} s</text>')
    legend = []
    for line, points in zip(plot.lines, lines, strict=True):
        colour, dashes, mark = (_GREY, "5 4", "- -") if line.reference else (_BLUE, "none", "\N{EM DASH}")
        path = " ".join(f"{x(second)},{y(value)}" for second, value in points)
        style = f'fill="none" stroke="{colour}" stroke-width="1.6" stroke-dasharray="{dashes}"'
        parts.append(f'<polyline points="{path}" {style} stroke-linejoin="round"/>')
        if line.name:
            legend.append(f'<tspan dx="16" fill="{colour}">{mark} {escape(line.name)}</tspan>')
    return "".join(parts) + f'<text x="{_WIDTH - _RIGHT}" y="22" text-anchor="end">{"".join(legend)}</text>'


def _points(
    values: Sequence[float | None], merge: Callable[[list[float]], float]
) -> list[tuple[float, float]]:
    width = math.ceil(len(values) / _POINTS)
    points = []
    for start in range(0, len(values), width):
        if known := [value for value in values[start : start + width] if value is not None]:
            points.append((min(start + width / 2, len(values)), merge(known)))
    return points


def _ticks(highest: float, most: int) -> list[float]:
    """Round numbers from zero to at least `highest`."""
    highest = highest or most
    power = 10.0 ** math.floor(math.log10(highest / most))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * most >= highest)
    return [step * count for count in range(math.ceil(highest / step) + 1)]
