"""What Tidegate stores about a message, and its two stored forms: headers and a compact row."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

FORMAT = 1
PREFIX = "tidegate-"
MAX_TEXT_BYTES = 500
_CLOCK_SLACK = 1.0


class History(NamedTuple):
    attempts: int = 0
    """Failures charged so far."""
    spent: float = 0.0
    """Seconds that those attempts and their waits took."""
    due: float = 0.0
    """Wall time before which the message must not start."""
    first_failed: float = 0.0
    """Wall time of the first failure, charged or not."""
    last_charged: float = 0.0
    """Wall time of the latest charge, while an outage may still refund it."""
    deaths: int = 0
    """How often a process died while it may have been running the message."""
    deaths_alone: int = 0
    """How many of those deaths came while nothing else was running."""
    deferred_at: float = 0.0
    """Wall time at which `due` was set, which shows when a clock has gone back since."""
    reason: str = ""
    error: str = ""

    def moved_back(self, wall: float) -> Self:
        """Itself, unless it is from the future: this clock has gone back, or another host's is fast.

        Then the whole wait is the most that is left, and its failures are dated early, lest they seem new.
        """
        if self.deferred_at <= wall + _CLOCK_SLACK:
            return self
        back = self.due - wall
        return self._replace(
            due=self.due - self.deferred_at + wall,
            first_failed=self.first_failed and self.first_failed - back,
            last_charged=self.last_charged and self.last_charged - back,
            deferred_at=wall,
        )

    def to_headers(self) -> list[tuple[str, bytes]]:
        """The headers of a copy. Their size has a fixed bound."""
        if self is NO_HISTORY:
            return [_FORMAT_HEADER]
        return [_FORMAT_HEADER] + [
            (name, str(value).encode(errors="replace")[:MAX_TEXT_BYTES])
            for name, value in zip(_HEADERS, self, strict=True)
            if value
        ]

    @classmethod
    def from_headers(cls, headers: Iterable[tuple[object, object]]) -> History:
        """Read a copy's headers. A bad value counts as absent."""
        row: list[object] = []
        for name, value in headers:
            if name in _POSITIONS:
                row, index = row or list(NO_HISTORY), _POSITIONS[name]
                row[index] = _parse(value, NO_HISTORY[index])
        return cls._make(row) if row else NO_HISTORY

    def to_row(self) -> list[float]:
        """The numbers alone, for stored state. That state carries the format's version."""
        return [value and round(value, 3) for value in self if not isinstance(value, str)]

    @classmethod
    def from_row(cls, row: Sequence[object]) -> Self:
        """Read `to_row`'s result. A bad value counts as absent."""
        return cls._make(
            _parse(row[index] if index < len(row) else None, default) for index, default in enumerate(cls())
        )


_HEADERS = [PREFIX + field.replace("_", "-") for field in History._fields]
_POSITIONS: dict[object, int] = {name: index for index, name in enumerate(_HEADERS)}
_FORMAT_HEADER = f"{PREFIX}format", b"%d" % FORMAT
# Far beyond any real count or date, and small enough for every conversion downstream.
_MAX_NUMBER = 1e11


def _parse(value: Any, default: object) -> object:
    if isinstance(default, str):
        text = value.decode(errors="ignore") if isinstance(value, bytes) else value
        return text[:MAX_TEXT_BYTES] if isinstance(text, str) else default
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        return default
    if not 0 <= number < _MAX_NUMBER:
        return default
    return int(number) if isinstance(default, int) else number


NO_HISTORY = History()
SUSPECTED = History(deaths=1)
"""For a message with nothing stored that a dead owner may have been running. Known by identity."""
