"""A route of the web application: which requests it covers, and which of them get in."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence

from pydantic import Field

from tidegate.asgi.admission import Admission
from tidegate.asgi.http import RETRY, Scope, body_size, segments
from tidegate.errors import ConfigError, describe
from tidegate.overload.levels import PRIORITIES, Priority
from tidegate.overload.policy import REDUCED_SHARE
from tidegate.reasons import Reason
from tidegate.schema import Schema, Word
from tidegate.units import PositiveDuration

log = logging.getLogger("tidegate")

Cost = float | Callable[[Scope], float]

_PATTERN = re.compile(r"(?:([A-Za-z]+)\s+)?(/[^*?\s]*(?:(?<=/)\*)?)")
# Retries come in bursts, so the budget of this many may be saved up.
_RETRIES_SAVED = 10
# The retry budget binds only beside fresh work: a first attempt that got in within this many seconds.
_FRESH_FOR = 1.0


class Pattern:
    """`/orders`, `POST /orders/{id}/pay` or `/reports/*`."""

    def __init__(self, text: str) -> None:
        found = _PATTERN.fullmatch(text.strip()) if isinstance(text, str) else None
        if found is None or ":path}" in text:
            raise ConfigError(f"A route looks like '/pay', 'POST /orders/{{id}}' or '/files/*', not {text!r}")
        method, parts = (found[1] or "").upper(), segments(found[2])
        self.text = f"{method} /{'/'.join(parts)}".strip()
        self._methods = ("GET", "HEAD") if method == "GET" else (method,) if method else ()
        self._open_ended = parts[-1:] == ["*"]
        self._parts = [None if part[0] + part[-1] == "{}" else part for part in parts if part != "*"]
        if any(part and "{" in part for part in self._parts):
            raise ConfigError(f"Route {text!r}: a {{name}} stands for a whole segment of the path")

    def matches(self, method: str, path: Sequence[str]) -> bool:
        extra = len(path) - len(self._parts)
        return (
            (extra == 0 or (extra > 0 and self._open_ended))
            and (not self._methods or method in self._methods)
            and all(part is None or part == found for part, found in zip(self._parts, path, strict=False))
        )


class Options(Schema):
    priority: Word[Priority] = "default"
    cost: Cost | None = None
    max_cost: float | None = Field(None, ge=0)
    deadline: PositiveDuration | None = None
    measured: bool = True


class Rule:
    def __init__(self, pattern: Pattern, options: Options, uses: Sequence[str]) -> None:
        if options.cost is not None and options.max_cost is None:
            raise ConfigError(f"Route {pattern.text!r}: cost= needs max_cost=")
        self.pattern = pattern
        self.options = options
        self.uses = uses
        self.rank = PRIORITIES.index(options.priority)
        self.counts: Counter[str] = Counter()
        self._turn = self._retry_credit = 0.0
        self._fresh_at = -math.inf
        self._cost_failed = False

    def refusal(self, admission: Admission, scope: Scope, now: float, *, retry: bool) -> str | None:
        """Why the policy keeps this request out, or `None`."""
        level, action = admission.level, admission.ask(now)
        row = admission.governor.policy[level]
        if action == "pause":
            return Reason.LEVEL
        if row.costly == "park" and self._is_costly(scope):
            return Reason.COSTLY
        budgeted = retry and level and now - self._fresh_at < _FRESH_FOR
        if budgeted and self._retry_credit < 1:
            return RETRY
        if action == "reduced" and not (admission.fits_reduced() if self.uses else self._has_turn()):
            return Reason.LEVEL
        if level:
            earned = row.retries if self.rank else row.urgent_retries
            self._retry_credit = min(self._retry_credit + earned - bool(budgeted), _RETRIES_SAVED)
        if not retry:
            self._fresh_at = now
        return None

    def _has_turn(self) -> bool:
        """With no dependency whose limit could be shared out, the requests themselves are."""
        admitted, self._turn = divmod(self._turn + REDUCED_SHARE, 1)
        return bool(admitted)

    def _is_costly(self, scope: Scope) -> bool:
        cost, most = self.options.cost, self.options.max_cost
        if most is None:
            return False
        try:
            # Written so that a cost of NaN is costly too.
            return not (body_size(scope) if cost is None else cost(scope) if callable(cost) else cost) <= most
        except Exception as error:
            if not self._cost_failed:
                log.warning("cost= of %r raised %s: such requests count as costly", self, describe(error))
            self._cost_failed = True
            return True

    def __repr__(self) -> str:
        return f"<Route {self.pattern.text!r}>"
