"""Keeps a replay just short of a dependency's capacity while live work uses it too.

The adaptive limit keeps a short queue at the dependency, to be sure of filling it. Live calls would stand
in that queue, and the live workers would cut their own limits to shorten it. So a replay finds out now and
then how long its calls take at half its concurrency, and lets them take only a little longer than that.
"""

import math
from collections.abc import Sequence

# A live worker's limit still grows freely up to 1.18 times its baseline.
_ALLOWED = math.log(1.1)
_FIRST = 4
_FIRST_STRIDE = math.log(1.3)
# A window ends at this standard error, a third of what is allowed, or after a second or five calls' time.
_PRECISE = 0.03
_PATIENCE, _PATIENCE_IN_CALLS = 1.0, 5
_FEWEST = 8
# Windows between two looks at half concurrency, which then cost about 2% of the throughput.
_STEPS = 30
# Added to each time, because differences under a millisecond are the event loop's.
_SLACK = 0.001


class Courtesy:
    def __init__(self, now: float, running: int = 0) -> None:
        self._wanted = self._measured_at = float(max(running, _FIRST))
        self._base: tuple[float, float] | None = None
        """The mean log time at half concurrency and its error, or `None` while they are being measured."""
        self._steps = 0
        self._starting = not running
        self._scores: list[float] = []
        self._saturated = False
        self._changed_at = now

    @property
    def limit(self) -> int:
        return max(1, round(self._wanted / 2 if self._base is None else self._wanted))

    def update(self, times: Sequence[float], usual: float, saturated: bool, now: float) -> None:
        """Call it each tick, with the times of the calls that ended, and their `usual` time."""
        age = now - self._changed_at
        if age < 2 * usual:
            return
        scores = self._scores
        scores += (math.log(time + _SLACK) for time in times)
        self._saturated |= saturated
        if len(scores) < _FEWEST:
            return
        mean = sum(scores) / len(scores)
        error = math.sqrt(sum((score - mean) ** 2 for score in scores)) / len(scores)
        far_over = self._base is not None and mean - self._base[0] > _ALLOWED + 3 * error
        if error < _PRECISE or far_over or age > max(_PATIENCE, _PATIENCE_IN_CALLS * usual):
            self._step(mean, error)
            self._scores, self._saturated, self._changed_at = [], False, now

    def _step(self, mean: float, error: float) -> None:
        if self._base is None:
            self._base, self._steps, self._measured_at = (mean, error), 0, self._wanted
            return
        # What cannot be told from noise is let through. The adaptive limit still stands behind this one.
        noise = max(0.0, math.hypot(error, self._base[1]) - _PRECISE)
        room = _ALLOWED + noise - (mean - self._base[0])
        if room < 0:
            self._wanted = max(1.0, self._wanted * max(math.exp(room), 0.5))
            self._starting = False
        elif self._saturated:
            quick = self._starting and room > _ALLOWED / 2
            self._wanted *= math.exp(_FIRST_STRIDE if quick else min(room, _FIRST_STRIDE) / 2)
        self._steps += 1
        if self._steps >= _STEPS or self._wanted < self._measured_at / 2:
            self._base = None
