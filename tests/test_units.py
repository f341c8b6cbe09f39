from datetime import timedelta

import pytest

from tidegate.text import span_text
from tidegate.units import per_second, seconds


@pytest.mark.parametrize(
    ("written", "expected"),
    [("250ms", 0.25), (" 2 S ", 2), ("1h 30m", 5400), ("1.5", 1.5), (3, 3), (timedelta(minutes=1), 60)],
)
def test_durations(written, expected):
    assert seconds(written) == expected


@pytest.mark.parametrize("written", ["", "soon", "-1s", "2 fortnights", "1s2", True, float("nan"), -1, None])
def test_bad_durations(written):
    with pytest.raises(ValueError, match="expected a duration"):
        seconds(written)


@pytest.mark.parametrize(
    ("written", "expected"),
    [("200/s", 200), ("30 per Minute", 0.5), ("100/10s", 10), ("100/.5s", 200), (5, 5), ("7", 7)],
)
def test_rates(written, expected):
    assert per_second(written) == expected


@pytest.mark.parametrize("written", ["", "fast", "0/s", "5/0s", "-1/s", "5/fortnight", "inf"])
def test_bad_rates(written):
    with pytest.raises(ValueError, match="expected a rate"):
        per_second(written)


@pytest.mark.parametrize(
    ("span", "text"),
    [(0, "0 ms"), (0.01234, "12.3 ms"), (0.9999, "1 s"), (100, "100 s"), (150, "2.5 min"), (1e8, "1,160 d")],
)
def test_spans_are_shown_to_three_figures(span, text):
    assert span_text(span) == text
