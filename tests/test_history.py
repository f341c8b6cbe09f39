"""History's two stored forms."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidegate.history import MAX_TEXT_BYTES, NO_HISTORY, History

# Brokers hold these for as long as a message stays parked. Never change them: add samples for new formats.
SAMPLE = History(
    3, 7.25, 1800000064.5, 1800000000.125, 1800000056.5, 2, 1, 1800000057.5, "exhausted", "ValueError: café"
)
FORMAT_1_HEADERS = [
    ("tidegate-format", b"1"),
    ("tidegate-attempts", b"3"),
    ("tidegate-spent", b"7.25"),
    ("tidegate-due", b"1800000064.5"),
    ("tidegate-first-failed", b"1800000000.125"),
    ("tidegate-last-charged", b"1800000056.5"),
    ("tidegate-deaths", b"2"),
    ("tidegate-deaths-alone", b"1"),
    ("tidegate-deferred-at", b"1800000057.5"),
    ("tidegate-reason", b"exhausted"),
    ("tidegate-error", b"ValueError: caf\xc3\xa9"),
]
FORMAT_1_ROW = [3, 7.25, 1800000064.5, 1800000000.125, 1800000056.5, 2, 1, 1800000057.5]

NAMES = [name for name, _ in FORMAT_1_HEADERS]

counts = st.integers(0, 10**9)
seconds = st.floats(0, 1e10)
short_texts = st.text(max_size=MAX_TEXT_BYTES // 4)
histories = st.builds(
    History, counts, seconds, seconds, seconds, seconds, counts, counts, seconds, short_texts, short_texts
)
numbers = st.integers() | st.floats() | st.just(10**400)
junk = st.recursive(
    st.none() | st.booleans() | st.binary() | st.text() | numbers | numbers.map(lambda n: str(n).encode()),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


def assert_usable(history):
    assert [type(value) for value in history] == [type(value) for value in NO_HISTORY]
    assert all(math.isfinite(number) and number >= 0 for number in history.to_row())
    assert History.from_headers(history.to_headers()).to_row() == history.to_row()


def test_format_1_opens():
    assert History.from_headers(FORMAT_1_HEADERS) == SAMPLE
    assert History.from_headers([(name, value.decode()) for name, value in FORMAT_1_HEADERS]) == SAMPLE
    assert History.from_headers([("tidegate-format", b"1")]) == NO_HISTORY
    assert History.from_row(FORMAT_1_ROW) == SAMPLE._replace(reason="", error="")


def test_format_1_is_what_is_written():
    assert SAMPLE.to_headers() == FORMAT_1_HEADERS
    assert SAMPLE.to_row() == FORMAT_1_ROW


@given(histories)
def test_headers_keep_everything(history):
    assert History.from_headers(history.to_headers()) == history


@given(histories)
def test_a_row_keeps_the_numbers_to_a_millisecond(history):
    read = History.from_row(json.loads(json.dumps(history.to_row())))
    assert read[:8] == pytest.approx(history[:8], abs=0.001, rel=0)
    assert read.to_row() == history.to_row()


@given(histories, st.text(min_size=1), st.integers(1, 2000))
def test_a_long_error_is_cut_between_characters_and_stays_that_size(history, text, repeats):
    error = text * repeats
    headers = history._replace(error=error).to_headers()
    read = History.from_headers(headers)
    assert max(len(value) for _, value in headers) <= MAX_TEXT_BYTES
    assert error.startswith(read.error)
    assert read.error == error or len(read.error.encode()) > MAX_TEXT_BYTES - 4
    assert History.from_headers(read.to_headers()) == read


def test_an_error_that_is_not_unicode_can_be_stored():
    assert History.from_headers(History(error="bad \udcff name").to_headers()).error == "bad ? name"


@given(st.lists(st.tuples(st.sampled_from(NAMES) | st.text() | st.binary(), junk)))
def test_any_headers_give_a_usable_history(headers):
    assert_usable(History.from_headers(headers))


@given(st.lists(junk, max_size=12))
def test_any_row_gives_a_usable_history(row):
    assert_usable(History.from_row(row))


@pytest.mark.parametrize("bad", [b"", b"-1", b"nan", b"inf", b"1e30", b"three", b"\xff", None, [3], 1e400])
def test_a_bad_value_spoils_only_its_own_field(bad):
    headers = [*FORMAT_1_HEADERS, ("tidegate-attempts", bad)]
    assert History.from_headers(headers) == SAMPLE._replace(attempts=0)
    assert History.from_row([3, bad, *FORMAT_1_ROW[2:]]).to_row() == [3, 0, *FORMAT_1_ROW[2:]]


def test_a_short_row_and_unknown_headers_are_read():
    assert History.from_row([3]) == History(attempts=3)
    assert History.from_headers([*FORMAT_1_HEADERS, ("tidegate-colour", b"red")]) == SAMPLE
