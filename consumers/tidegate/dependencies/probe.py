"""The experiment that finds the baseline: cut the limit, and see whether latency follows."""

import math

from tidegate.dependencies.baseline import Baseline
from tidegate.dependencies.gauge import Gauge, Ticks
from tidegate.dependencies.replicas import Replicas
from tidegate.dependencies.window import Window

_IDLED = 0.25
"""A fall in goodput, as a logarithm, that shows idle capacity: two standard errors."""
_PRECISE = 0.12
"""A standard error that leaves 1.4x between 1x and 2x, 99 times in 100. Later probes refine it."""
_ROUGH = 0.22
"""A standard error that will do when calls are so few or uneven that more would cost seconds of goodput."""
_LONG = 1.5
_VAGUE = 0.3
"""A standard error too large to learn from."""
_PLENTY = 300
"""Calls after which a probe ends, however uneven they are."""
_HEARTBEATS = 3.0
"""Seconds to wait for other replicas: a heartbeat there, one back, and one to spare."""
_DRAINED = 0.05
"""A fall in score from one window to the next that is too small to be a queue still draining."""


def probe(
    gauge: Gauge, base: Baseline, replicas: Replicas, loaded: Window, low: float
) -> Ticks[Window | None]:
    """Lowers the limit to `low`, and on by halves while that helps. Returns calls that met no queue."""
    above, limit = loaded, max(round(low), 1)
    while True:
        window = yield from _measure(gauge, base, replicas, limit)
        if window.error > _VAGUE or window.hopeless:
            return None
        expected = base.proven and not base.compare(window) and not base.lossy(window)
        if expected or limit == 1 or not _followed(above, window):
            return window
        above, limit = window, limit // 2


def _followed(above: Window, below: Window) -> bool:
    """Whether latency fell as fast as the limit, so that goodput stayed and calls were still queueing."""
    kept = max(1 - below.loss, 0.01) / max(1 - above.loss, 0.01)
    return above.score - below.score + math.log(kept) > math.log(above.used / below.limit) - _IDLED


def _measure(gauge: Gauge, base: Baseline, replicas: Replicas, limit: int) -> Ticks[Window]:
    gauge.set(limit)
    replicas.join()
    if replicas:
        yield from gauge.wait(_HEARTBEATS, lambda: replicas.all_have("cut"))
        gauge.unsettle()
    # Calls that hang may hold every permit that is left.
    patience = 2 + 10 * gauge.span

    def enough(window: Window) -> bool:
        # Among replicas the cut lasts for heartbeats anyway, so precision comes free.
        if replicas and window.seconds < _HEARTBEATS / 6:
            return False
        precise = window.error < (_ROUGH if window.seconds > _LONG + gauge.span else _PRECISE)
        return precise or window.samples + window.lost > _PLENTY or window.hopeless

    window = yield from gauge.watch(enough, patience)
    # A surprise is measured again, and for as long as it falls: other callers and abandoned calls
    # keep a queue going after we have left it.
    while base.proven and base.compare(window) and window.error < _VAGUE and not replicas.calling:
        earlier, window = window, (yield from gauge.watch(enough, patience))
        if window.score > earlier.score - _DRAINED:
            break
    replicas.measured = replicas.cut
    yield from gauge.wait(_HEARTBEATS + 2 * window.seconds, lambda: replicas.all_have("measured"))
    return window
