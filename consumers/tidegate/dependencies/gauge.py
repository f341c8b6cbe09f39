"""Sets a limit and gathers the calls that show its effect."""

import math
from collections.abc import Callable, Generator

from tidegate.dependencies.calls import TICK, Calls
from tidegate.dependencies.curve import Curve, Point
from tidegate.dependencies.window import LONG, TELLING, Shape, Window, thinned

type Ticks[T] = Generator[None, None, T]
"""Work that takes several ticks: each `yield` waits for the next."""

_SMALL_CHANGE = 0.1
"""A change of less than this share moves latency by less than its noise, so nothing needs to settle."""
_STILL_BUSY = 2.0
"""Seconds after work last waited, besides a call's time."""


class Gauge:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.now = 0.0
        self.latency: float | None = None
        self.span = 0.0
        self.curve = Curve()
        self.last: Window | None = None
        """The latest window to be completed."""
        self.calls = Calls()
        self.saturated_at = -math.inf
        self._shape = Shape()
        self._tick_began = self._changed = self._settled = -math.inf

    @property
    def busy(self) -> bool:
        return self.now - self.saturated_at < _STILL_BUSY + self.span

    @property
    def longest(self) -> float:
        """Seconds that one step of a trial may be watched."""
        return max(LONG, 3 * self.span)

    def feed(self, calls: Calls, now: float) -> None:
        if calls.saturated:
            self.saturated_at = now
        self.calls, self._tick_began, self.now = calls, max(self.now, now - 10 * TICK), now

    def set(self, limit: int) -> None:
        if abs(limit - self.limit) > _SMALL_CHANGE * self.limit:
            self.unsettle()
        self.limit = limit

    def ease(self, limit: float, seconds: float) -> Ticks[None]:
        """Raises the limit evenly, so that the added calls do not arrive together."""
        low, began = self.limit, self.now - TICK
        while self.now - began < seconds:
            self.set(round(low + (limit - low) * (self.now - began) / seconds))
            yield

    def unsettle(self, seconds: float | None = None) -> None:
        """The load has just changed: calls that end soon say more about the old one."""
        self._changed, self._settled = self.now, self.now + (self.span if seconds is None else seconds)

    def wait(self, seconds: float, done: Callable[[], bool] = lambda: False) -> Ticks[None]:
        deadline = self.now + seconds
        while not done() and self.now < deadline:
            yield

    def watch(self, enough: Callable[[Window], bool], patience: float = math.inf) -> Ticks[Window]:
        """Gathers calls until they are `enough`, or until none has ended for `patience` seconds."""
        window = None
        heard = self.now
        while self.now - heard < patience:
            yield
            calls = self.calls
            if calls.ended:
                heard = self.now
                if window or self._has_settled():
                    window = window or Window(self.limit, self._tick_began, self._shape)
                    window.add(calls, self.now)
                    self._note(window)
                    if window.seconds >= self.span and enough(window):
                        break
            elif window:
                window.saturated |= calls.saturated
        window = window or Window(self.limit, self.now, self._shape)
        self._shape.learn(window)
        self.last = window
        self.curve.add(Point.of(window))
        self._note(window)
        return window

    def _note(self, window: Window) -> None:
        self.latency = window.mean or self.latency
        # A few quick calls that end between the slow ones must not close a window by themselves.
        self.span = window.span if window.samples >= TELLING else max(self.span, window.span)

    def _has_settled(self) -> bool:
        starts = thinned(self.calls.starts + self.calls.timeouts[:32], 32)
        old = sum(start < self._changed for start in starts)
        return self.now - TICK / 2 >= self._settled and 2 * old <= len(starts)
