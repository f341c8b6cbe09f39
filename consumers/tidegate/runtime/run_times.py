"""How long a tenant's next message will take, to tell whether it can still meet its deadline.

The estimate leans low, since a message that is given up in error may be dropped for good.
"""

import math
from collections import deque
from statistics import median_low

_KEPT = 9
"""Runs behind an estimate. Fewer than half of them change nothing, however slow they were."""
_FEWEST = 3
_FAR_QUICKER = 4
"""A run this many times quicker than the estimate shows that the earlier ones are out of date."""
_TRY_EVERY = 1.0
"""Seconds. With everything expiring, no run would ever show that the handler has become quick again."""
_MOST_TENANTS = 2048


class RunTime:
    def __init__(self) -> None:
        self.expected = 0.0
        self._latest: deque[float] = deque(maxlen=_KEPT)
        self._try_at = math.inf

    def add(self, seconds: float) -> None:
        if seconds * _FAR_QUICKER < self.expected:
            self._latest.clear()
        self._latest.append(seconds)
        self.expected = median_low(self._latest) if len(self._latest) >= _FEWEST else 0.0
        self._try_at = math.inf

    def gets_a_try(self, now: float) -> bool:
        """Asked for each message that has time left, though too little."""
        due = now >= self._try_at
        self._try_at = now + _TRY_EVERY if due else min(self._try_at, now + _TRY_EVERY)
        return due


class RunTimes:
    def __init__(self, *, by_tenant: bool) -> None:
        self._by_tenant = by_tenant
        self._tenants: dict[bytes | None, RunTime] = {}

    def of(self, tenant: bytes | None) -> RunTime:
        name = tenant if self._by_tenant else None
        found = self._tenants[name] = self._tenants.pop(name) if name in self._tenants else RunTime()
        if len(self._tenants) > _MOST_TENANTS:
            del self._tenants[next(iter(self._tenants))]
        return found

    def add(self, tenants: list[bytes | None], times: list[float]) -> None:
        for tenant, seconds in zip(tenants, times, strict=True):
            self.of(tenant).add(seconds)
