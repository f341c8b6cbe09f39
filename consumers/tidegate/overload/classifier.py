"""Turns readings into one level for each subject: quick up, stepwise down."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tidegate.overload.levels import Level
from tidegate.overload.thresholds import DEFAULTS, STABLE_FOR, Step, Thresholds
from tidegate.settings import thresholds_for

EXPIRY = 5.0
"""Seconds that a reading counts for. A paused handler brings no new ones, and must not stay paused."""
_RELAPSE = 600.0
"""A level that returns within this many seconds was left too early."""
_MOST_PATIENCE = 16
"""Each relapse doubles the wait before a step down, up to this factor: half a minute by default."""


class Change(NamedTuple):
    subject: str
    before: Level
    after: Level
    signal: str
    value: float


class _Rule(NamedTuple):
    steps: list[Step]
    stable_for: float


@dataclass(slots=True)
class _Subject:
    values: dict[str, float] = field(default_factory=dict)
    read_at: dict[str, float] = field(default_factory=dict)
    level: Level = Level.NORMAL
    cause: str = ""
    held_at: float = 0.0
    """When a signal last justified the level."""
    left_at: dict[Level, float] = field(default_factory=dict)
    patience: int = 1


class Classifier:
    def __init__(self, overrides: Mapping[str, Thresholds]) -> None:
        self._overrides = overrides
        self._rules: dict[str, _Rule] = {}
        self._subjects: dict[str, _Subject] = {}
        self._active: dict[str, _Subject] = {}
        for signal in (*overrides, *DEFAULTS):
            self.define(signal, DEFAULTS.get(signal, Thresholds()))

    def define(self, signal: str, thresholds: Thresholds) -> None:
        merged = thresholds_for(signal, thresholds, self._overrides)
        stable_for = STABLE_FOR if merged.stable_for is None else merged.stable_for
        self._rules[signal] = _Rule(merged.steps(), stable_for)

    def steps(self, signal: str) -> list[Step]:
        return self._rules[signal].steps

    def read(self, subject: str, readings: Mapping[str, float], now: float) -> None:
        for signal, value in readings.items():
            if not math.isnan(value):
                if subject not in self._active:
                    self._active[subject] = self._subjects.setdefault(subject, _Subject())
                state = self._active[subject]
                state.values[signal], state.read_at[signal] = value, now

    def update(self, now: float) -> list[Change]:
        changes = []
        for subject, state in list(self._active.items()):
            for signal in [signal for signal, at in state.read_at.items() if now - at > EXPIRY]:
                del state.values[signal], state.read_at[signal]
            before, cause = state.level, state.cause
            self._move(state, now)
            if state.level != before:
                signal = state.cause or cause
                changes.append(Change(subject, before, state.level, signal, state.values.get(signal, 0.0)))
            if not state.level and not state.values:
                del self._active[subject]
        return changes

    def level(self, subject: str) -> Level:
        state = self._subjects.get(subject)
        return state.level if state else Level.NORMAL

    def cause(self, subject: str) -> str:
        state = self._subjects.get(subject)
        return state.cause if state else ""

    def readings(self, subject: str) -> Mapping[str, float]:
        state = self._subjects.get(subject)
        return state.values if state else {}

    def _move(self, state: _Subject, now: float) -> None:
        level, cause = self._justified(state)
        if level > state.level:
            if now - state.left_at.get(level, -math.inf) < _RELAPSE:
                state.patience = min(2 * state.patience, _MOST_PATIENCE)
            elif not state.level:
                state.patience = 1
        if level >= state.level:
            state.level, state.cause, state.held_at = level, cause, now
        elif now - state.held_at >= self._rules[state.cause].stable_for * self._patience(state):
            state.left_at[state.level] = state.held_at = now
            state.level = Level(state.level - 1)
            if level == state.level:
                state.cause = cause

    def _patience(self, state: _Subject) -> int:
        """A signal that is still near its thresholds may be hovering; one far below them has recovered."""
        steps = self._rules[state.cause].steps
        return state.patience if state.values.get(state.cause, -math.inf) > steps[0].enter / 2 else 1

    def _justified(self, state: _Subject) -> tuple[Level, str]:
        """The highest level that a signal calls for. Only the present cause gets the benefit of its exits."""
        highest, cause = Level.NORMAL, ""
        for signal, value in state.values.items():
            if rule := self._rules.get(signal):
                ours = signal == state.cause
                for level, enter, leave in rule.steps:
                    holds = value >= enter or (ours and level <= state.level and value > leave)
                    if holds and (level > highest or (ours and level == highest)):
                        highest, cause = level, signal
        return highest, cause
