"""What a handler raises to say what should become of its message."""

import time
from contextlib import suppress
from datetime import timedelta
from email.utils import parsedate_to_datetime

from tidegate.selectors import as_time
from tidegate.units import DurationLike, seconds

# It is another system's word, and some send a date where a duration belongs.
_LONGEST_RETRY_AFTER = 3600.0


class Park(Exception):
    """Put the message in parking now, with no retries."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)


class Defer(Exception):
    """Run the message again later. No attempt is charged. A wait that has already passed counts as none."""

    def __init__(self, after: DurationLike = 1.0) -> None:
        super().__init__(after)
        number = after.total_seconds() if isinstance(after, timedelta) else after
        self.after = 0.0 if isinstance(number, (int, float)) and number < 0 else seconds(after)


class Overloaded(Exception):
    """The dependency pushed back, as with a 429 or 503: slow down, and charge no attempt.

    `retry_after` takes a duration, or the text of a Retry-After header. Text that is neither is ignored.
    """

    def __init__(self, retry_after: DurationLike | None = None) -> None:
        super().__init__(retry_after)
        after = None if retry_after is None else _retry_after(retry_after)
        self.retry_after = after and min(after, _LONGEST_RETRY_AFTER)


class Refused(Overloaded):
    """`Dependency.call()` got no permit in time. Left uncaught, it defers the message uncharged."""


class Invalid(Exception):
    """A message could not be decoded, or a selector failed on it. The cause says why."""


def verdict(error: BaseException) -> BaseException:
    """The one error that speaks for a task group's."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    leaves = [verdict(one) for one in error.exceptions]
    real = [one for one in leaves if not isinstance(one, (Defer, Overloaded))]
    return next((one for one in real if isinstance(one, Park)), (real or leaves)[0])


def _retry_after(value: DurationLike) -> float | None:
    with suppress(ValueError):
        return seconds(value)
    with suppress(ValueError, OverflowError):
        return max(0.0, as_time(parsedate_to_datetime(str(value))) - time.time())
    return None
