"""Remembers a limit at which a dependency stops answering altogether.

One that crashes or bans its caller may show no queue first. The search would climb past the same limit after
each recovery, and bring it down again.
"""

import math

from tidegate.dependencies.outage import Outage

_FIRST_REST = 10.0
_LONGER = 3
"""Each rest over the last. A wall that was chance so costs time in proportion to the evidence for it."""
_LONGEST_REST = 900.0
_SHORTEST_STEP, _LONGEST_STEP = 0.025, 0.1
"""Toward the wall. Halving the distance would find it sooner, but bring it down at every other step."""


class Wall:
    """Any outage may begin just as the limit rises, so it takes two in a row that agree on the place."""

    def __init__(self) -> None:
        self.most = math.inf
        """The highest limit to allow."""
        self.rest = _FIRST_REST
        """Seconds after an outage before `most` may rise."""
        self._rests_until = -math.inf
        self._bears, self._breaks = 0, 0
        """The wall is above the one limit, and no higher than the other."""
        self._others_struck = False

    def follow(self, outage: Outage, now: float, *, others_struck: bool) -> bool:
        """Once a tick. Returns whether an outage has just shown where the wall is."""
        self._others_struck = (self._others_struck or others_struck) and not outage.calm
        if outage.over:
            return self._judge(outage, now)
        if outage.high >= self.most and outage.high_held and now >= self._rests_until:
            self._bears = outage.high
            step = min(max((self._breaks / self._bears - 1) / 2, _SHORTEST_STEP), _LONGEST_STEP)
            self.most = max(round(self._bears * (1 + step)), self._bears + 1)
            if self._bears >= self._breaks:
                self._begin_anew(0, 0)
        return False

    def _judge(self, outage: Outage, now: float) -> bool:
        bears, breaks = max(self._bears, outage.below), min(self._breaks, outage.high)
        if outage.struck and bears < breaks:
            if self.most < math.inf:
                self.rest = min(_LONGER * self.rest, _LONGEST_REST)
            self._bears, self._breaks = bears, breaks
            self.most, self._rests_until = bears, now + self.rest
            return True
        # An outage at a limit that it had borne disproves the wall, unless another replica caused it.
        if not (self._others_struck and self.most < math.inf):
            self._begin_anew(*((outage.below, outage.high) if outage.struck else (0, 0)))
        return False

    def _begin_anew(self, bears: int, breaks: int) -> None:
        self._bears, self._breaks, self.most, self.rest = bears, breaks, math.inf, _FIRST_REST
