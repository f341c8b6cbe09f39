"""Times and offsets as they are typed."""

import time
from datetime import UTC, date, datetime, timedelta

import pytest

from tidegate import ConfigError
from tidegate.operations.times import moment, moment_text, offset_ranges, offsets_text

NOW = datetime(2026, 3, 10, 23, 30, tzinfo=UTC).timestamp()


@pytest.fixture(autouse=True)
def two_hours_east(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EET-2")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("2026-03-01T09:30Z", "2026-03-01 11:30:00"),
        (" 2026-03-01t09:30:15z\r\n", "2026-03-01 11:30:15"),
        ("2026-03-01 09:30 UTC", "2026-03-01 11:30:00"),
        ("2026-03-01 09:30 -05:00", "2026-03-01 16:30:00"),
        ("2026-03-01 09:30", "2026-03-01 09:30:00"),
        ("2026-03-01", "2026-03-01 00:00:00"),
        ("2026-03-01 9:30", "2026-03-01 09:30:00"),
        ("2026-03-01 UTC", "2026-03-01 02:00:00"),
        ("2026-03-01+03:00", "2026-02-28 23:00:00"),
        ("2026-03-01 +02:00", "2026-03-01 00:00:00"),
        ("2026-03-01 -05:00", "2026-03-01 07:00:00"),
        ("20260301", "2026-03-01 00:00:00"),
        ("2h", "2026-03-10 23:30:00"),
        ("1 hour 30 min ago", "2026-03-11 00:00:00"),
        ("Yesterday", "2026-03-10 00:00:00"),
        ("yesterday at 9:15", "2026-03-10 09:15:00"),
        ("yesterday 9:15 utc", "2026-03-09 11:15:00"),
        ("yesterday 24:00", "2026-03-11 00:00:00"),
        ("today", "2026-03-11 00:00:00"),
        ("01:05", "2026-03-11 01:05:00"),
        ("now", "2026-03-11 01:30:00"),
        ("1772357400", "2026-03-01 11:30:00"),
        ("1772357400000", "2026-03-01 11:30:00"),
        (1772357400, "2026-03-01 11:30:00"),
        (date(2026, 3, 1), "2026-03-01 00:00:00"),
        (datetime(2026, 3, 1, 9, 30, tzinfo=UTC), "2026-03-01 11:30:00"),
        (timedelta(hours=2), "2026-03-10 23:30:00"),
    ],
)
def test_a_time_is_read_and_shown_with_its_zone(typed, shown):
    found = moment(typed, NOW, "since")
    assert moment_text(found) == f"{shown}+02:00"
    assert moment(moment_text(found), NOW, "since") == found


def test_a_capital_m_is_minutes_only_after_hours():
    assert moment("1H 30M", NOW, "until") == NOW - 5400
    with pytest.raises(ConfigError, match="months or minutes"):
        moment("6M", NOW, "until")


DOUBTFUL_NUMBERS = ["2026", "5", "202603010930", "2026030109", -1, 3600]


@pytest.mark.parametrize(
    "typed", ["", "soon", "25:00", "2026-02-30", "03/01/2026", "2026-03-01-05:00", "9999w", *DOUBTFUL_NUMBERS]
)
def test_a_doubtful_time_is_refused(typed):
    with pytest.raises(ConfigError, match="since: expected a time"):
        moment(typed, NOW, "since")


def test_offsets_include_both_ends():
    ranges = offset_ranges(["0:100-199, 1 : 7", "2:-3", "3:5-"])
    assert [ranges[0], ranges[1], ranges[2]] == [range(100, 200), range(7, 8), range(4)]
    assert offsets_text(ranges) == "0:100-199, 1:7-7, 2:0-3, 3:5-"


@pytest.mark.parametrize("typed", ["", "0", "0:", "0:9-1", "0:1 2", "0:1,0:2", "a:1-2", {0: (1, 2)}])
def test_bad_offsets_are_refused(typed):
    with pytest.raises(ConfigError, match="offsets: "):
        offset_ranges(typed)
