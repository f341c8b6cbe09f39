"""Where each signal enters and leaves each level."""

from itertools import pairwise
from typing import Annotated, NamedTuple, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from tidegate.overload.levels import Level
from tidegate.schema import Schema
from tidegate.units import Duration, seconds

EXIT_SHARE = 0.7
"""Of the enter value, where no exit is given: a signal must swing by a third to cross both."""
STABLE_FOR = 2.0
"""Seconds under an exit value before each step down: four steps fit in the 10 s allowed for a recovery."""


def _number(value: object) -> object:
    """Lets a threshold be written as `"250ms"`, `"90%"` or `"off"`."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    try:
        if text.endswith("%"):
            return float(text[:-1]) / 100
        return float("inf") if text == "off" else float(text) if text[-1:].isdigit() else seconds(text)
    except ValueError:
        raise ValueError("expected a number, a duration such as '250ms', a percentage or 'off'") from None


Value = Annotated[float, BeforeValidator(_number), Field(gt=float("-inf"))]


class Step(NamedTuple):
    level: Level
    enter: float
    exit: float


class Thresholds(Schema):
    """A level begins when the signal reaches its value, and ends once it has stayed under its exit."""

    model_config = ConfigDict(allow_inf_nan=True)

    elevated: Value | None = None
    degraded: Value | None = None
    severe: Value | None = None
    critical: Value | None = None
    elevated_exit: Value | None = None
    degraded_exit: Value | None = None
    severe_exit: Value | None = None
    critical_exit: Value | None = None
    stable_for: Duration | None = None

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        steps = self.steps()
        for level, enter, _ in steps:
            name = level.name.lower()
            if (leave := getattr(self, f"{name}_exit")) is not None and leave > enter:
                raise ValueError(f"{name}_exit ({leave:g}) must not be above {name} ({enter:g})")
        for lower, higher in pairwise(steps):
            if lower.enter > higher.enter:
                raise ValueError(
                    f"{lower.level.name.lower()} ({lower.enter:g}) must not be above "
                    f"{higher.level.name.lower()} ({higher.enter:g}): a higher value means more load"
                )
        return self

    def over(self, default: Thresholds) -> Thresholds:
        """These values, and the default's for the rest. A moved threshold drops the default's exit."""
        given = self.model_dump(exclude_none=True)
        return default.model_copy(update={f"{name}_exit": None for name in given if name in _NAMES} | given)

    def steps(self) -> list[Step]:
        """The levels that this signal can cause, lowest first."""
        steps = []
        for name, level in _NAMES.items():
            enter, leave = getattr(self, name), getattr(self, f"{name}_exit")
            if enter is not None and enter < float("inf"):
                usual = enter - abs(enter) * (1 - EXIT_SHARE)
                steps.append(Step(level, enter, usual if leave is None else min(leave, enter)))
        return steps


_NAMES = {level.name.lower(): level for level in Level if level}

SHARES = {"timeouts", "push_back", "refusals", "retry_ratio", "memory"}
"""The signals that run from 0 to 1."""

DEFAULTS: dict[str, Thresholds] = {
    # The limit itself holds latency at up to 2x, and ten times slower reads as 7x to 10x.
    "latency_ratio": Thresholds(elevated=3, degraded=5, severe=20),
    # In seconds. Only the user knows what is slow.
    "latency_p50": Thresholds(),
    "latency_p99": Thresholds(),
    # Shares of calls. None is CRITICAL: the limit and the breaker already hold back a failing dependency.
    "timeouts": Thresholds(elevated=0.05, degraded=0.2, severe=0.5),
    "push_back": Thresholds(elevated=0.2, degraded=0.5, severe=0.9),
    "refusals": Thresholds(elevated=0.05, degraded=0.2, severe=0.5),
    # Above the 20% that the retry budget allows beside fresh work.
    "retry_ratio": Thresholds(elevated=0.3),
    # In seconds. It holds back lower priorities only.
    "queue_age": Thresholds(elevated=1, degraded=5),
    # In seconds. A broker session ends after 10 s without a heartbeat.
    "loop_lag": Thresholds(elevated=0.25, degraded=0.5, severe=1.5, critical=4),
    # Share of the memory limit. Memory moves slowly, so the exits are close.
    "memory": Thresholds(
        elevated=0.8,
        degraded=0.85,
        severe=0.9,
        critical=0.95,
        elevated_exit=0.77,
        degraded_exit=0.82,
        severe_exit=0.87,
        critical_exit=0.92,
    ),
    # In cores. A full CPU with a responsive loop is a consumer doing its job.
    "cpu": Thresholds(),
}
