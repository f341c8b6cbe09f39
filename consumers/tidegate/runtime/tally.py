"""Counts of what became of a source's messages, logged now and then rather than one by one."""

import logging
import math
from collections import Counter, defaultdict
from typing import Literal

from tidegate.reasons import Reason

log = logging.getLogger("tidegate")

Action = Literal["deferred", "parked", "dropped"]
_LOG_EVERY = 10.0
_ROUTINE = {Reason.REQUESTED, Reason.COSTLY}


class Tally:
    def __init__(self, source: str) -> None:
        self.counts: Counter[tuple[Action, Reason]] = Counter()
        self.troubles: dict[Reason, str] = {}
        """The faults that stand now, with their details."""
        self._source = source
        self._reports: dict[Reason, dict[object, str]] = defaultdict(dict)
        self._unlogged: dict[tuple[Action, Reason], tuple[int, str]] = {}
        self._logged_at: dict[tuple[Action, Reason], float] = {}

    def add(self, action: Action, reason: Reason, example: str = "", count: int = 1) -> None:
        self.counts[action, reason] += count
        before, earlier = self._unlogged.get((action, reason), (0, ""))
        self._unlogged[action, reason] = before + count, example or earlier

    def trouble(self, reason: Reason, detail: str | None, *, by: object = None) -> None:
        """Where several report one reason, it stands until each has ended its own. The earliest is shown."""
        reports = self._reports[reason]
        if detail is None:
            reports.pop(by, None)
        else:
            if by not in reports and detail not in reports.values():
                log.warning("%r has trouble (%s): %s", self._source, reason, detail)
            reports[by] = detail
        if reports:
            self.troubles[reason] = next(iter(reports.values()))
        elif self.troubles.pop(reason, None) is not None:
            log.info("%r is clear of %s", self._source, reason)

    def report(self, now: float = math.inf) -> None:
        """Log each kind that is due. With no time given, all are."""
        for kind in [kind for kind in self._unlogged if now - self._logged_at.get(kind, -1e9) >= _LOG_EVERY]:
            (action, reason), (count, example) = kind, self._unlogged.pop(kind)
            self._logged_at[kind] = now
            severity = logging.INFO if reason in _ROUTINE else logging.WARNING
            example = example and f"; the latest was {example}"
            log.log(severity, "%r %s %d (%s)%s", self._source, action, count, reason, example)
