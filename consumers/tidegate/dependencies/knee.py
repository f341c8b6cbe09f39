"""Holds a dependency that thrashes at its knee: the shortest queue that keeps it busy.

Behind a network delay such a dependency tips over, because a slower server holds more of the calls.
So the limit moves a little after every turn of the calls, and dips as soon as a queue stands.
"""

import math

from tidegate.dependencies.baseline import DOUBLE, Baseline
from tidegate.dependencies.window import LONG, Window

_SPARE = 0.3
"""Calls that may queue, over the root of the limit: chance moves the number being served by that root."""
_GAIN = 0.1
"""Share of the error that is corrected for good in one turn of the calls."""
_DIP = 0.4
"""Share of the error that is cut only while it lasts."""
_FASTER, _SLOWER = 1.7, 0.6
"""What a step up is multiplied by after no queue, and after some: ten steps find three times the room."""
_HURRIED, _LONGEST = 0.15, 0.4
"""Steps up, as logarithms: the first after a change, and the most."""
_BURST = 0.2
"""Share of a step up that shows as a queue at first, because the added calls arrive together."""
_LEAP = 0.05
"""A step that is taken back, rather than corrected, if it finds a queue."""
_ENOUGH = 30
"""Calls to steer by. With fewer, the limit follows their noise."""
_LIFE = 300
"""Seconds, or turns if those are longer. To look again costs a tenth of goodput for up to a tenth of that."""
_SLID, _DIPPED = -0.12, -0.4
"""Falls of the limit, without and with its dip, after which the queue may be an error in the baseline."""


class Knee:
    def __init__(self, usual: Window, replicas: int = 1) -> None:
        self._replicas = replicas
        self.target = self._spare(usual)
        """Latency over the baseline, as a logarithm."""
        self._stride = self._dip = self._slid = self._age = 0.0

    @property
    def lost(self) -> bool:
        """Whether cuts have failed to bring latency back."""
        return self._slid < _SLID or self._slid + self._dip < _DIPPED

    @property
    def stale(self) -> bool:
        return self._age > _LIFE

    def resume(self, *, moved: bool) -> None:
        """Goes on after an experiment. If the knee has `moved`, it may be far above the limit."""
        self._slid = 0
        if moved:
            self._stride, self._dip = _HURRIED, 0

    def decisive(self, base: Baseline, window: Window) -> bool:
        return window.samples >= _ENOUGH or window.seconds > LONG or base.over(window) > DOUBLE

    def step(self, base: Baseline, window: Window, *, may_grow: bool) -> float:
        """How far to move the limit, as a logarithm."""
        self.target = self._spare(window)
        self._age += window.seconds / max(window.turnover, 1)
        room, stride, dipped = self.target - base.over(window), self._stride, self._dip
        step = _GAIN * room * min(window.seconds / window.turnover, 2)
        if room > -_BURST * stride:
            step = min(max(stride * (_FASTER if room > self.target / 2 else _SLOWER), step), _LONGEST)
        if step > 0 and not may_grow:
            return 0
        self._slid = min(self._slid + step, 0)
        if step < 0 and stride > _LEAP:
            step = max(room, -stride)
        self._stride, self._dip = max(step, 0), _DIP * min(room + window.error, 0)
        return step + self._dip - dipped

    def _spare(self, window: Window) -> float:
        return _SPARE * math.sqrt(window.uneven / window.limit / self._replicas)
