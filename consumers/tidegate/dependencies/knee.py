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
_CURIOUS, _HURRIED, _LONGEST = 0.1, 0.15, 0.4
"""Steps up, as logarithms: one to look for room, the first after a change, and the most."""
_BURST = 0.35
"""Share of a step up that may show as a queue at first, because the added calls arrive together."""
_LEAP = 0.05
"""A step that is judged by its own size, which stands out from noise, and taken back if it finds a queue."""
_CLEAR = 0.1
"""Share of a leap that may show as a queue, and the next still be longer."""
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
        self._leap = 0.0
        """The step that is to open a climb."""

    @property
    def lost(self) -> bool:
        """Whether cuts have failed to bring latency back."""
        return self._slid < _SLID or self._slid + self._dip < _DIPPED

    @property
    def stale(self) -> bool:
        return self._age > _LIFE

    def resume(self, base: Baseline) -> None:
        """Goes on after a probe. A queue within the baseline's error may be none, which a leap shows."""
        self._slid = 0
        if self.target < max(_LEAP, 2 * base.error):
            self._leap = max(self._leap, _CURIOUS)

    def moved(self) -> None:
        """The knee may now be far above the limit."""
        self._stride, self._leap, self._dip, self._slid = _HURRIED, _HURRIED, 0, 0

    def decisive(self, base: Baseline, window: Window) -> bool:
        if self._stride > _LEAP:
            queue = base.over(window) - self.target - _BURST * self._stride
            return abs(queue) > 1.5 * window.error or window.seconds > max(LONG, 3 * window.span)
        return window.samples >= _ENOUGH or window.seconds > LONG or base.over(window) > DOUBLE

    def step(self, base: Baseline, window: Window, *, may_grow: bool) -> float:
        """How far to move the limit, as a logarithm."""
        self.target = self._spare(window)
        self._age += window.seconds / max(window.turnover, 1)
        room, stride, dipped = self.target - base.over(window), self._stride, self._dip
        step = _GAIN * room * min(window.seconds / window.turnover, 2)
        if room > -_BURST * stride:
            clear = room > (-_CLEAR * stride if stride > _LEAP else self.target / 2)
            step = min(max(stride * (_FASTER if clear else _SLOWER), step), _LONGEST)
        if self._leap and room > -2 * window.error:
            step = max(step, self._leap)
        self._leap = 0
        if step > 0 and not may_grow:
            return 0
        self._slid = min(self._slid + step, 0)
        if step < 0 and stride > _LEAP:
            step = max(room, -stride)
        self._stride, self._dip = max(step, 0), _DIP * min(room + window.error, 0)
        return step + self._dip - dipped

    def _spare(self, window: Window) -> float:
        return _SPARE * math.sqrt(window.uneven / window.limit / self._replicas)
