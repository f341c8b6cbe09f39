"""What a run showed: one record a second, and figures for each phase."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tidegate.overload.levels import Level
from tidegate.simulation.scenario import Model

_REACHED = 0.9
_PRECISION = 0.04
"""Goodput is judged over enough calls to know it within this share."""


class Second(NamedTuple):
    capacity: float
    goodput: int
    """Calls that succeeded before their caller gave up."""
    possible: float
    """The capacity, or all the work that there was, if that is less."""
    limit: int
    """Summed over the replicas."""
    level: Level
    latency: float | None
    """The median at the dependency."""
    unloaded: float


@dataclass
class Phase:
    start: int
    end: int
    capacity: float
    goodput: float
    share: float | None
    """Goodput over what was possible, from the first second of the phase."""
    reached_after: int | None
    """Seconds until goodput was at 90% of what was possible."""
    latency: float | None
    """The median at the dependency, over its unloaded median."""
    limit: int
    level: str


@dataclass
class DependencyResult:
    seconds: list[Second] = field(default_factory=list)
    phases: list[Phase] = field(default_factory=list)
    _ratios: list[float] = field(default_factory=list)

    def record(self, second: Second, latencies: list[float]) -> None:
        self.seconds.append(second)
        self._ratios += [latency / second.unloaded for latency in latencies]

    def end_phase(self, model: Model) -> None:
        start = self.phases[-1].end if self.phases else 0
        seconds = self.seconds[start:]
        self.phases.append(
            Phase(
                start=start,
                end=len(self.seconds),
                capacity=sum(second.capacity for second in seconds) / len(seconds),
                goodput=sum(second.goodput for second in seconds) / len(seconds),
                share=share(seconds),
                reached_after=_reached_after(seconds, model),
                latency=quantile(self._ratios, 0.5),
                limit=round(quantile([second.limit for second in seconds], 0.5) or 0),
                level=str(max(second.level for second in seconds)),
            )
        )
        self._ratios = []


@dataclass
class SourceResult:
    handled: int = 0
    backlog: list[int] = field(default_factory=list)
    """Messages not yet settled, each second."""
    waits: list[float] = field(default_factory=list)
    """From publish to finish, for messages that arrived during the run."""


@dataclass
class Result:
    dependencies: dict[str, DependencyResult]
    sources: dict[str, SourceResult]
    ignored: list[str] = field(default_factory=list)
    """Sections of the user's settings that name nothing in the scenario."""


def share(seconds: Sequence[Second]) -> float | None:
    possible = sum(second.possible for second in seconds)
    return sum(second.goodput for second in seconds) / possible if possible else None


def quantile(values: Sequence[float], rank: float) -> float | None:
    return sorted(values)[int(len(values) * rank)] if values else None


def _reached_after(seconds: Sequence[Second], model: Model) -> int | None:
    """Two stretches in a row must reach it: after a drop, the first seconds only empty the pipe."""
    square = (1 + model.spread**2) * (1 + model.dear_share * (model.dear_factor**2 - 1))
    variance = square * (model.service / model.mean_service) ** 2 - 1
    needed = max(3, 4 * model.call_time, variance / _PRECISION**2 / max(model.capacity, 1))
    length = max(min(round(needed), len(seconds) // 3), 1)
    for start in range(len(seconds) - 2 * length + 1):
        shares = (share(seconds[at : at + length]) for at in (start, start + length))
        if all(one is None or one >= _REACHED for one in shares):
            return start
    return None
