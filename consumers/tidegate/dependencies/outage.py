"""Notices a spell in which every call was lost, and what the limit was doing when it began."""

from tidegate.dependencies.gauge import Gauge
from tidegate.dependencies.window import BRIEF

_FEW = 3
_UNLIKELY = 8
"""Times the usual losses between two successes. With `_FEW` more, chance gives such a run once in 2,000."""
_MEMORY = 30
"""Successes that the usual losses are averaged over."""
_SOON = 3.0
"""Seconds, or calls' time if that is longer. An outage this soon after a new high may be our doing."""


class Outage:
    """The next one. It watches from the end of the last, until it is `over` itself."""

    def __init__(self, gauge: Gauge, usual: int, odds: float = 0) -> None:
        self.usual = usual
        """The latest limit at which no call was lost, leaving out the climb from the last outage."""
        self.odds = odds
        """Calls that are usually lost for each success."""
        self.span = gauge.span
        """A call's time before it began. The last calls to succeed are the slowest."""
        self.high = self.below = 0
        """The highest limit that was in use, and the one before it."""
        self.timed_out = self.pushed_back = False
        self.over = False
        self._gauge = gauge
        self._rose_at = self._succeeded_at = gauge.now
        self._lost = 0
        self._under_load = False
        """Whether work was waiting when it began. A bad message that fails alone says nothing of a limit."""

    @property
    def calm(self) -> bool:
        return not self._lost

    @property
    def high_held(self) -> bool:
        """Whether calls went on succeeding for long enough after the limit last rose to a new high."""
        return self._succeeded_at - self._rose_at >= _SOON * max(self.span, 1)

    @property
    def struck(self) -> bool:
        """Whether every call has been lost since just after a new high."""
        return self._begun and self._under_load and not self.high_held and self.below > 0

    def watch(self) -> None:
        """Once a tick, before the limit moves."""
        gauge, calls = self._gauge, self._gauge.calls
        if not self._begun and gauge.busy and gauge.limit > self.high:
            self.below, self.high, self._rose_at = max(self.high, gauge.limit // 2), gauge.limit, gauge.now
        if calls.latencies:
            self.over = self._begun and gauge.now - self._succeeded_at > BRIEF + 2 * self.span
            count = len(calls.latencies)
            self.odds = (self.odds * _MEMORY + min(self._lost, self._enough)) / (_MEMORY + count)
            if self.over:
                return
            if len(calls.latencies) == calls.ended and self.calm:
                self.span = gauge.span
                self.usual = gauge.limit if self.high_held else max(self.usual, gauge.limit)
            self._succeeded_at, self._lost = gauge.now, 0
            self.timed_out = self.pushed_back = False
        if not self._begun:
            self._under_load = gauge.busy
        self._lost += calls.ended - len(calls.latencies)
        self.timed_out |= bool(calls.timeouts)
        self.pushed_back |= bool(calls.push_backs)

    @property
    def _enough(self) -> float:
        return _FEW + _UNLIKELY * self.odds

    @property
    def _begun(self) -> bool:
        return self._lost >= self._enough
