"""Finds how many calls a dependency can bear at once."""

import math

from tidegate.dependencies.calls import TICK, Calls
from tidegate.dependencies.window import SLACK, Window, thinned

INITIAL = 10
_TARGET = math.log(1.4)
_DOUBLE = math.log(2)


class AdaptiveLimit:
    def __init__(self, maximum: int) -> None:
        self.limit = min(INITIAL, maximum)
        self.baseline: float | None = None
        self.latency: float | None = None
        self._maximum = maximum
        self._exact = self._peak = float(self.limit)
        self._base = math.inf
        self._usual_loss = 0.0
        self._window: Window | None = None
        self._before: Window | None = None
        self._changed = self._settled = self._hold = self._ticked = -math.inf
        self._span = 0.0
        self._stride = _DOUBLE
        self._probe_at = self._probe_began = -math.inf

    def update(self, calls: Calls, now: float, wall: float) -> None:
        began, self._ticked = max(self._ticked, now - 10 * TICK), now
        if not (calls.latencies or calls.timeouts or calls.push_backs or calls.failures):
            if self._before and now - self._changed > 2 + 20 * self._span:
                self._probe_at, self._before = now + 10, None
                self._set(self._peak, now)
            return
        if self._window is None:
            starts = thinned(calls.starts, 32) + thinned(calls.timeouts, 32)
            if now - TICK / 2 < self._settled or 2 * sum(s < self._changed for s in starts) > len(starts):
                return
            self._window = Window(self.limit, began)
        window = self._window
        window.add(calls, now)
        if window.samples:
            self.latency = window.mean
        if window.seconds >= window.span:
            self._judge(window, now)

    def share(self) -> dict[str, float]:
        return {}

    def hear(self, peers: list[dict[str, float]]) -> None:
        pass

    def _judge(self, window: Window, now: float) -> None:
        ended = window.lost + window.succeeded
        lossy = window.lost >= 3 and window.loss > self._usual_loss + 0.02 + 2 * math.sqrt(
            self._usual_loss / ended
        )
        over = window.score - self._base
        if lossy and window.loss > 0.9:
            self._before, self._hold, self._stride = None, now, 0.2
            self._peak = self._exact / 2
            self._set(self._exact / 2, now)
        elif self._before:
            if window.error < 0.08 or window.samples > 200:
                self._conclude(self._before, window, now)
        elif lossy:
            self._hold, self._stride = now + max(2, 5 * window.span), 0.03
            self._lower(window, max(self._exact / 2, min(window.served, window.limit * 0.95)), now)
        elif self.baseline is None:
            if window.error < 0.12 or window.samples > 100:
                self._rebase(window.score)
                self._raise(window, _DOUBLE, now)
        elif over + 2 * window.error < -0.1:
            self._rebase(window.score + window.error)
            self._probe_at = now
            self._set(self._exact, now)
        elif abs(over - _TARGET) > 2.5 * window.error or window.error < 0.05:
            if over < _TARGET / 2 and window.limit < self._maximum:
                self._raise(window, _DOUBLE, now)
            elif window.saturated and now >= self._probe_at:
                self._probe(window, self._exact / 2, now)
            elif over < _TARGET:
                self._raise(window, (_TARGET - over) / 2, now)
            else:
                self._stride = min(self._stride, 0.2)
                self._lower(window, self._exact * math.exp((_TARGET - over) * 0.7), now)

    def _raise(self, window: Window, step: float, now: float) -> None:
        if window.saturated and now >= self._hold:
            step, self._stride = min(step, self._stride), min(2 * self._stride, _DOUBLE)
            self._set(self._exact * math.exp(step), now)
            self._peak = max(self._peak, self._exact)
        else:
            self._set(self._exact, now)

    def _lower(self, window: Window, to: float, now: float) -> None:
        if to < 0.7 * self._peak or to < 1:
            self._probe_began = now
            self._probe(window, max(min(to, self._exact / 2), self._exact / 4), now)
        else:
            self._set(to, now)

    def _probe(self, window: Window, to: float, now: float) -> None:
        self._before = window
        self._set(math.floor(to), now)

    def _conclude(self, before: Window, window: Window, now: float) -> None:
        fall = before.score - window.score + math.log((1 - window.loss) / max(1 - before.loss, 0.01))
        known = abs(window.score - self._base) < 0.1 and window.loss < self._usual_loss + 0.02
        if not known and window.limit > 1 and fall > 0.7 * math.log(before.limit / window.limit):
            self._probe(window, window.limit / 2, now)
            return
        self._before, self._usual_loss = None, window.loss
        self._rebase((self._base + window.score) / 2 if known else window.score)
        self._probe_at = now + max(10, 20 * (now - self._changed))
        self._peak = max(window.limit, before.limit * min(1, math.exp(_TARGET - fall)))
        self._set(self._peak, now)

    def _rebase(self, score: float) -> None:
        self._base, self.baseline = score, max(math.exp(score) - SLACK, 0)

    def _set(self, exact: float, now: float) -> None:
        if self._window:
            self._span = self._window.span
        self._exact = min(max(exact, 1), self._maximum)
        limit, self._window = round(self._exact), None
        if abs(limit - self.limit) > 0.1 * self.limit:
            self._changed, self._settled = now, now + self._span
        self.limit = limit
