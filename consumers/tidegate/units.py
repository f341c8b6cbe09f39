"""Durations, rates and sizes, as people write them."""

import math
import re
import sys
from datetime import timedelta
from typing import Annotated

from pydantic import BeforeValidator, Field

_SECONDS = {
    name: seconds
    for seconds, names in {
        1e-6: "us µs μs",
        1e-3: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER})\s*([^\W\d]+)\s*")
_LONGEST_TEXT = 100

DurationLike = str | float | timedelta


def seconds(value: object) -> float:
    """From `"250ms"`, `"1h 30m"`, a number of seconds or a `timedelta`."""
    result = math.nan
    if isinstance(value, timedelta):
        result = value.total_seconds()
    elif isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) <= sys.float_info.max:
        result = float(value)
    elif isinstance(value, str) and 0 < len(text := value.strip().lower()) < _LONGEST_TEXT:
        if re.fullmatch(_NUMBER, text):
            result = float(text)
        elif not _PART.sub("", text):
            parts = [float(count) * _SECONDS.get(unit, math.nan) for count, unit in _PART.findall(text)]
            # Rounded, or "10us" would be a little less than 0.00001.
            result = round(sum(parts), 12)
    if not 0 <= result < math.inf:
        raise ValueError("expected a duration such as '250ms', '2s', '1h 30m' or a number of seconds")
    return result


def per_second(value: object, *, or_zero: bool = False) -> float:
    """From `"200/s"`, `"30 per minute"`, `"100/10s"` or a number."""
    count, _, period = str(value).lower().replace(" per ", "/").partition("/")
    period = period.strip() or "s"
    try:
        rate = float(count) / seconds(period if re.match(_NUMBER, period) else f"1{period}")
    except ValueError, ZeroDivisionError:
        rate = math.nan
    if not (0 < rate < math.inf or (or_zero and rate == 0)):
        raise ValueError("expected a rate above zero, such as '200/s', '30/min' or a number per second")
    return rate


Duration = Annotated[float, BeforeValidator(seconds)]
PositiveDuration = Annotated[float, BeforeValidator(seconds), Field(gt=0)]
Rate = Annotated[float, BeforeValidator(per_second)]
