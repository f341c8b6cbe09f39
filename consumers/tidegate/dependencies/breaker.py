"""Telling an outage from bad messages, by evidence."""

import math
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

# Each success halves the count of failures, so it reaches 20 only when about 9 calls in 10 fail.
_MANY = 20
# Fewer are enough when nothing has succeeded for a while, and more messages wait or keep coming.
_FEW = 3
_SILENCE = 1.0
_KEEP_COMING = 10.0
# Or when they have gone on failing for this long, which is well within the default retries.
_LONG_SILENCE = 60.0
# An open breaker that has had nothing to probe with for this long knows nothing about the present.
_LAPSE = 60.0
PROBE_INTERVAL = 0.4
# How long the messages that a successful probe jumped over may fail without reopening the breaker.
_JUMPED_GRACE = 30.0
# Stored times are rounded to milliseconds, and pass through the wall clock.
_SLACK = 0.005
_OUTAGES_KEPT = 64


class Witness(NamedTuple):
    """Who failed."""

    identity: Hashable
    tenant: bytes | None = None
    first_failed: float = math.inf
    """When it failed for the first time, if this is not the first."""
    timed_out_before: bool = False


class Breaker:
    """Opens when many different messages fail and few succeed. While open it lets probes through on a timer.

    Probes are not tracked, so one that hangs or is cancelled cannot keep it open.
    """

    def __init__(self) -> None:
        self.is_open = False
        self.last_success = -math.inf
        """When the latest call to succeed had begun."""
        self.stride = 1
        """How far into the waiting messages the next jumping probe goes."""
        self.failures = 0
        self._witnesses: set[Hashable] = set()
        self._tenants: set[bytes | None] = set()
        self._began = self._first_start = self._silent_since = self._latest = self._failed_at = 0.0
        self._next_probe = 0.0
        self._probes = self._jumped = 0
        self._grace_until = 0.0
        self._outages: deque[tuple[float, float]] = deque(maxlen=_OUTAGES_KEPT)

    @property
    def doubting(self) -> bool:
        return self.is_open or self.failures > 0

    def succeeded(self, count: int, latest_start: float, now: float) -> None:
        self.last_success = max(self.last_success, latest_start)
        if not self.is_open:
            # If the next messages succeed too, it was an outage that ended, and not a run of bad ones.
            self._jumped >>= count // _MANY + (not self.failures)
        # A call that began before the failures did says nothing about them.
        if not self.doubting or latest_start < self._first_start:
            return
        if self.is_open:
            self._close(now)
        self.failures >>= count
        self._witnesses.clear()
        if not self.failures:
            self._tenants.clear()

    def failed(self, witness: Witness, started: float, now: float) -> None:
        if self.is_open:
            return
        needed = _MANY + self._excused(now)
        self._failed_at = now
        # A message that others have succeeded after is known to be bad by itself.
        if witness.first_failed >= self.last_success and witness.identity not in self._witnesses:
            if not self.failures:
                self._began = now
            if not self._witnesses:
                self._first_start, self._silent_since = started, now
            if len(self._witnesses) < needed:
                self._witnesses.add(witness.identity)
            self.failures += 1
            self._latest = now
        # Even that one shows that a run of failures is not confined to one tenant.
        if self._witnesses and len(self._tenants) < 2:
            self._tenants.add(witness.tenant)
        if self.failures >= needed:
            self._open(now)

    def review(self, now: float, latency: float, waiting: int) -> None:
        """Open on the weaker evidence, or lapse. `waiting` counts the messages that need the dependency."""
        if self.is_open and not waiting and now - self._next_probe > _LAPSE:
            self._close(now)
        count = len(self._witnesses)
        if (
            self.is_open
            or count < _FEW + self._excused(now)
            or now - self._silent_since < self.window(latency)
        ):
            return
        keep_coming = self._latest - self._silent_since > _KEEP_COMING
        if waiting > count or keep_coming or self._failed_at - self._silent_since > _LONG_SILENCE:
            self._open(now)

    @staticmethod
    def window(latency: float) -> float:
        """How long it takes for an outage to show."""
        return max(_SILENCE, 3 * latency)

    def probe_wait(self, now: float) -> float:
        return max(0.0, self._next_probe - now) if self.is_open else 0.0

    def probe(self, now: float, waiting: int) -> int:
        """Start a probe. Returns which waiting message to try: the first, and one further on, by turns."""
        self._next_probe = now + PROBE_INTERVAL
        self._probes += 1
        if self._probes % 2 or not waiting:
            return 0
        self._jumped = min(self.stride, waiting - 1)
        if self.stride < 2 * waiting:
            self.stride *= 2
        return self._jumped

    def outage_at(self, moment: float) -> tuple[float, float] | None:
        """The outage, past or present, that `moment` falls in."""
        outages = [*self._outages, (self._began, math.inf)] if self.is_open else self._outages
        for began, ended in reversed(outages):
            if began - _SLACK <= moment <= ended:
                return began - _SLACK, ended
        return None

    def _excused(self, now: float) -> int:
        return self._jumped if now < self._grace_until else 0

    def _close(self, now: float) -> None:
        self.is_open, self.failures = False, 0
        self._outages.append((self._began, now))
        self._grace_until = now + _JUMPED_GRACE
        self._witnesses.clear()
        self._tenants.clear()

    def _open(self, now: float) -> None:
        # Failures of a single tenant are for that tenant's own breaker.
        if len(self._tenants) > 1 or None in self._tenants:
            self.is_open = True
            self._next_probe = now + PROBE_INTERVAL
            self._probes, self._jumped, self.stride = 0, 0, 1
