"""Goodput against the limit, from every window since the dependency last changed.

Some dependencies thrash, and give most just before a queue forms. Others fill up gradually, and give
their last tenth only to a longer queue. One window is too short to tell, so all of them are fitted with
each of a few shapes, at each place that the knee may be, and every fit counts by how likely it is.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from tidegate.dependencies.window import Window

RUNG = 0.04
"""Between the limits that are told apart, as a logarithm."""
_KNEES = range(-24, 12)
"""In rungs from the present limit: from a queue of 2.6x, to 1.6 times as many permits."""
_REACH = 60
"""Rungs. Calls at a limit eleven times higher or lower say nothing about this one."""
_DRIFT = 0.02
"""How far goodput wanders by itself, however many calls a window has."""
_IN_USE = 0.75
"""Of the limit. Counted over one window, a limit in full use comes out between this and 1.25."""
_LOSS = 0.02
_MOVED = 0.1
"""A change in goodput at one limit, beyond chance, that makes it another curve."""
_FADING = 0.98
"""What a window still counts for after each later turn of the calls: half after 35."""
_STRAY = 0.15
"""How far a real curve strays from the shapes, for each step above the present limit."""
_TRUST = 6
"""Degrees of freedom of the errors. So few let a curve that no shape fits prove little."""


class _Shape(NamedTuple):
    odds: float
    """Before any calls. They lean to thrashing, which costs more to miss than to imagine."""
    width: float
    """Of the knee."""
    slope: float = 0
    """Goodput lost for each step of the limit past the knee."""
    cliff: float = 0
    """Goodput lost at once. Behind a long network delay, a slower dependency holds more of the calls."""

    def goodput(self, past_knee: float) -> float:
        queue = self.width * math.log1p(math.exp(past_knee / self.width))
        return past_knee - queue * (1 + self.slope) - self.cliff * math.tanh(queue / 0.1)


_SHAPES = (
    _Shape(0.27, width=0.03),
    _Shape(0.24, width=0.12),
    _Shape(0.08, width=0.3),
    _Shape(0.15, width=0.05, slope=0.25),
    _Shape(0.12, width=0.05, slope=0.5),
    _Shape(0.08, width=0.04, slope=0.5, cliff=0.15),
    _Shape(0.06, width=0.03, slope=0.5, cliff=0.35),
)


class Point(NamedTuple):
    limit: int
    goodput: float
    error: float
    turns: float
    """How many calls' time it covers."""

    @classmethod
    def of(cls, window: Window) -> Point | None:
        # The end of a burst leaves permits unused, and lost calls would pass for a cliff.
        in_use = window.saturated and window.served > window.limit * _IN_USE
        if not in_use or window.samples < 2 or window.loss > _LOSS:
            return None
        # Little's law errs while a queue fills or empties, and a count errs where calls end in waves.
        gap = math.log(window.served / window.limit)
        turns = window.seconds / max(window.span, 0.5)
        return cls(window.limit, window.goodput + gap / 2, math.hypot(window.goodput_error, gap), turns)


class Fit(NamedTuple):
    goodputs: dict[int, float]
    """What to expect at each limit, as a logarithm."""
    thrashes: float
    """The chance that a longer queue lowers goodput."""


class Curve:
    def __init__(self) -> None:
        self._points: dict[int, tuple[float, float]] = {}
        """For each rung: the mean of its windows' goodputs, and their weight."""
        self._odds = self._odds_before = {shape: shape.odds for shape in _SHAPES}

    def forget(self, kept: float = 0.9) -> None:
        """The knee has moved. `kept` is the chance that the shape has not."""
        self._points.clear()
        self._odds_before = {shape: kept * one + (1 - kept) * shape.odds for shape, one in self._odds.items()}

    def add(self, point: Point | None) -> None:
        if point is None:
            return
        rung, variance = _rung(point.limit), point.error**2 + _DRIFT**2
        if near := self._points.get(rung) or self._points.get(rung - 1) or self._points.get(rung + 1):
            mean, weight = near
            if abs(point.goodput - mean) > _MOVED + 2.5 * math.sqrt(variance + 1 / weight):
                self.forget()
        fading = _FADING ** min(point.turns, 3)
        self._points = {
            at: (mean, weight * fading) for at, (mean, weight) in self._points.items() if weight > 1
        }
        mean, weight = self._points.get(rung, (0, 0))
        weight += 1 / variance
        self._points[rung] = mean + (point.goodput - mean) / variance / weight, weight

    def fit(self, limit: int, limits: list[int]) -> Fit | None:
        """`limits` are near the present `limit`. It takes a millisecond or two, and revises the odds."""
        here = _rung(limit)
        rungs = [_rung(one) - here for one in limits]
        sums, odds = [0.0] * len(limits), dict.fromkeys(_SHAPES, 0.0)
        for shape, knee, height, likely in self._fits(here):
            odds[shape] += likely
            table = _table(shape)
            sums = [sums[at] + likely * (height + table[rung - knee]) for at, rung in enumerate(rungs)]
        if not (total := sum(odds.values())):
            return None
        self._odds = {shape: one / total for shape, one in odds.items()}
        return Fit(
            {one: so_far / total for one, so_far in zip(limits, sums, strict=True)},
            sum(one for shape, one in self._odds.items() if shape.slope),
        )

    def _fits(self, here: int) -> Iterator[tuple[_Shape, int, float, float]]:
        """Each shape at each knee, with the height that fits best, and how likely that is."""
        points = [
            (rung - here, mean, 1 / (1 / weight + _DRIFT**2 / 4 + (_STRAY * RUNG * max(rung - here, 0)) ** 2))
            for rung, (mean, weight) in self._points.items()
            if abs(rung - here) < _REACH
        ]
        if not (total := sum(weight for *_, weight in points)):
            return
        for shape, odds in self._odds_before.items():
            table = _table(shape)
            for knee in _KNEES:
                misses = [(mean - table[rung - knee], weight) for rung, mean, weight in points]
                height = sum([miss * weight for miss, weight in misses]) / total
                misfit = sum([(miss - height) ** 2 * weight for miss, weight in misses])
                yield shape, knee, height, odds * (1 + misfit / _TRUST) ** ((1 - len(points) - _TRUST) / 2)


@cache
def _table(shape: _Shape) -> dict[int, float]:
    return {rungs: shape.goodput(rungs * RUNG) for rungs in range(-2 * _REACH, 2 * _REACH)}


def _rung(limit: int) -> int:
    return round(math.log(limit) / RUNG)
