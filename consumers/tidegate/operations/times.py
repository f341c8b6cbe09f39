"""Times and offsets as operators type them, and times as they are shown."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta

from tidegate.errors import ConfigError
from tidegate.units import seconds

MomentLike = str | float | datetime | date | timedelta
OffsetsLike = str | Iterable[str] | Mapping[int, range]

_DAYS_BACK = {"today": 0, "yesterday": 1}
_DAY_AND_TIME = re.compile(r"(today|yesterday)?\s*(?:at\s+)?(?:(\d{1,2})(:\d\d(?::\d\d)?)\s*(\S*))?")
_DATE = r"^(\d{4}-?\d\d-?\d\d)"
_UNIX_TIME = re.compile(r"\d{9,13}(\.\d*)?")
_MILLISECONDS_FROM = 1e11
# A number before 2001 or over a year ahead is more likely a duration, or a date with no separators.
_EARLIEST_NUMBER, _YEAR = 1e9, 366 * 86400
_MONTHS_OR_MINUTES = re.compile(r"[\d.\s]+M\b")
_OFFSETS = re.compile(r"(\d{1,9})\s*:\s*(\d{0,18})\s*(-?)\s*(\d{0,18})", re.ASCII)
_NO_END = 1 << 62


def moment(value: MomentLike, now: float, option: str) -> float:
    """Seconds since 1970. A duration counts back from `now`, and a time with no zone is local."""
    if isinstance(value, str) and _MONTHS_OR_MINUTES.match(value):
        raise ConfigError(f"{option}: 'M' could mean months or minutes. Write '180d' or '6min'")
    with suppress(ValueError, OverflowError, OSError):
        if 0 <= (found := _moment(value, now)) < _MILLISECONDS_FROM:
            return found
    raise ConfigError(
        f"{option}: expected a time such as '2026-03-01T09:30Z', '2026-03-01', 'yesterday 14:00' or '2h'"
    )


def _moment(value: MomentLike, now: float) -> float:
    if isinstance(value, timedelta):
        return now - seconds(value)
    if isinstance(value, int | float):
        if not _EARLIEST_NUMBER <= value <= now + _YEAR:
            raise ValueError("not a likely Unix time")
        return value
    if isinstance(value, date):
        return (value if isinstance(value, datetime) else datetime.combine(value, time())).timestamp()
    text = re.sub(r"\s*utc$", "z", " ".join(value.lower().split()))
    if text == "now":
        return now
    if _UNIX_TIME.fullmatch(text):
        return _moment(float(text) / (1000 if float(text) >= _MILLISECONDS_FROM else 1), now)
    if text and (match := _DAY_AND_TIME.fullmatch(text)):
        day, hour, rest, zone = match.groups()
        clock = time.fromisoformat(f"{hour:0>2}{rest}{zone.upper()}") if hour else time()
        today = datetime.fromtimestamp(now, clock.tzinfo).date()
        # Python reads 24:00 as 00:00, but it is the end of the day.
        back = _DAYS_BACK[day or "today"] - (hour == "24")
        return datetime.combine(today - timedelta(back), clock).timestamp()
    with suppress(ValueError):
        return _iso(text).timestamp()
    if not text.strip("0123456789."):
        raise ValueError("a bare number could be a year, an hour or a number of seconds")
    return now - seconds(text.removesuffix("ago"))


def _iso(text: str) -> datetime:
    """Python takes any character between a day and a time, so it would read a day's zone as its time."""
    if re.match(f"{_DATE}-", text):
        raise ValueError("either a time or a zone could follow")
    text = re.sub(f"{_DATE} ?(?=[z+-])", r"\1t00:00", text)
    text = re.sub(rf"{_DATE}[ t](?=\d:)", r"\1t0", text)
    return datetime.fromisoformat(re.sub(r" (?=[z+-])", "", text).upper())


def moment_text(at: float) -> str:
    """In the local zone, which is named, in a form that `moment` reads."""
    try:
        local = datetime.fromtimestamp(at, UTC).astimezone()
    except ValueError, OverflowError, OSError:
        return "an impossible time"
    return local.isoformat(" ", "seconds").replace("+00:00", " UTC")


def offset_ranges(offsets: OffsetsLike) -> dict[int, range]:
    """From `"0:100-199"`, with both ends included. Either end may be left out, and `"0:7"` is one offset."""
    if isinstance(offsets, Mapping):
        sound = (type(span) is range and span.step == 1 and span.start >= 0 for span in offsets.values())
        # To a broker, no offsets means all of them.
        if not offsets or not all(sound):
            raise ConfigError("offsets: expected a range for each partition, such as {0: range(100, 200)}")
        return dict(offsets)
    ranges: dict[int, range] = {}
    for part in (offsets if isinstance(offsets, str) else ",".join(offsets)).split(","):
        match = _OFFSETS.fullmatch(part.strip())
        if match is None or not (match[2] or match[3]) or (match[4] and not match[3]):
            raise ConfigError("offsets: expected PARTITION:FIRST-LAST, such as 0:100-199 or 0:100-")
        partition, first = int(match[1]), int(match[2] or 0)
        last = int(match[4] or _NO_END) if match[3] else first
        if last < first:
            raise ConfigError(f"offsets: {first}-{last} ends before it begins")
        if partition in ranges:
            raise ConfigError(f"offsets: partition {partition} is given twice")
        ranges[partition] = range(first, last + 1)
    return ranges


def offsets_text(ranges: Mapping[int, range]) -> str:
    return ", ".join(
        f"{partition}:{span.start}-{span.stop - 1 if span.stop < _NO_END else ''}"
        for partition, span in sorted(ranges.items())
    )
