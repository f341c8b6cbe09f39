"""Stored formats: what is written is read back, and anything else loses nothing. No broker."""

import copy
import zlib

from aiokafka.record.default_records import DefaultRecord
from hypothesis import given
from hypothesis import strategies as st
from pyroaring import BitMap64

from tidegate.history import NO_HISTORY, History
from tidegate_kafka import state
from tidegate_kafka.histories import Histories
from tidegate_kafka.message import Copy, ParkedCopy, copy_headers
from tidegate_kafka.parking import pack_resolved, unpack_resolved
from tidegate_kafka.progress import Progress
from tidegate_kafka.protocol import Partition

SIDE = Partition("orders.billing.delay", 1)

offsets = st.integers(0, 2**62)
bitmaps = st.sets(offsets | st.integers(0, 300)).map(BitMap64)
histories = st.tuples(st.integers(0, 999), st.just(0.5), st.integers(0, 2**31).map(float)).map(
    lambda row: History(*row)
)
values = st.none() | st.binary(max_size=20)
own_names = st.sampled_from(["tidegate-origin", "tidegate-timestamp", "tidegate-attempts", "tidegate-x"])
headers = st.lists(st.tuples(st.text(max_size=3) | own_names, values), max_size=6)


@st.composite
def states(draw):
    unfinished = draw(bitmaps)
    frontier = max(unfinished, default=0) + draw(st.integers(1, 99))
    remembered = Histories((offset, draw(histories)) for offset in list(unfinished)[:5])
    return state.State("ab12", frontier, unfinished, remembered, draw(st.booleans()), draw(bitmaps))


@given(states())
def test_a_state_comes_back_only_at_its_own_offset(stored):
    snapshot = state.parse(state.inline(state.pack(stored)))
    assert state.unpack(snapshot, stored.offset) == stored
    assert state.unpack(snapshot, stored.offset + 1) is None


@given(states(), st.data())
def test_a_damaged_state_counts_as_none(stored, data):
    snapshot = bytearray(state.pack(stored))
    at = data.draw(st.integers(0, len(snapshot) - 1))
    assert state.unpack(bytes(snapshot[:at]), stored.offset) is None
    snapshot[at] ^= data.draw(st.integers(1, 255))
    assert state.unpack(bytes(snapshot), stored.offset) in (None, stored)


@given(st.text(), st.binary())
def test_foreign_or_newer_metadata_counts_as_none(text, data):
    assert state.parse(f"other:{text}") is None
    assert state.parse(state.inline(data).replace(":1:", ":2:")) is None
    assert state.unpack(state.parse(f"tidegate:1:{text}") or b"", 0) is None
    assert state.unpack(zlib.compress(data), 0) is None


@given(st.builds(state.Pointer, st.integers(0, 10**17), st.integers(0, 1), st.integers(0, 2**32 - 1)))
def test_a_pointer_comes_back(pointer):
    assert state.parse(str(pointer)) == pointer


def test_the_first_format_is_still_read():
    snapshot = state.parse(
        "tidegate:1:eAGrVirJL8hMVrJSSkwyNFLSUUorys8ryUwtUrKy1FHKzIsvLU5VsiopKk3VUSouyMksUbIyNtJRysg"
        "sLskvykwtVrKKjjbXiTbSMdAzQMU6BrGxsbVcjAwIYGXAwADhMzIIAIWZGdgZAGKhHOY="
    )
    stored = state.State("ab12", 9, BitMap64([3, 7]), Histories([(7, History(attempts=2))]), True, BitMap64())
    assert state.unpack(snapshot, 3) == stored


@given(bitmaps, st.binary())
def test_a_damaged_note_resolves_nothing(resolved, junk):
    note = pack_resolved(resolved)
    assert unpack_resolved(note) == resolved
    assert not unpack_resolved(note[:-1])
    assert not unpack_resolved(junk)


@given(values, values, headers, histories, offsets, st.integers(-1, 2**42))
def test_a_copy_of_a_copy_looks_like_the_original(key, value, sent, history, offset, milliseconds):
    fresh = state.State("ab12", 0, BitMap64(), Histories(), False, BitMap64())
    progress = Progress(Partition("orders", 3), fresh, 0, copies=False)
    (original,) = (message,) = progress.messages([DefaultRecord(offset, milliseconds, 0, key, value, sent)])
    assert original.history is None
    for hop in range(2):
        message = Copy(DefaultRecord(hop, 5, 0, key, value, copy_headers(message, history)), SIDE)
    assert (message.source, message.partition, message.offset) == ("orders", 3, offset)
    assert (message.id, message.timestamp) == (original.id, original.timestamp)
    assert message.headers == [each for each in sent if not each[0].startswith("tidegate-")]
    assert (message.history or NO_HISTORY) == history


@given(headers)
def test_any_record_of_a_side_topic_is_a_message(sent):
    message = Copy(DefaultRecord(4, 5, 0, None, b"body", sent), SIDE)
    assert (message.body, message.id) == (b"body", "orders.billing.delay:1:4")


@given(headers)
def test_any_parked_record_is_the_same_message_after_a_redrive(sent):
    parked = ParkedCopy(DefaultRecord(4, 5, 0, None, b"body", sent), SIDE)
    again = Copy(DefaultRecord(8, 9, 0, None, b"body", copy_headers(parked, NO_HISTORY)), SIDE)
    assert (again.id, again.timestamp, again.headers) == (parked.id, parked.timestamp, parked.headers)
    assert again.history is None


def test_a_copy_can_be_cloned_like_any_message():
    message = Copy(DefaultRecord(4, 5, 0, None, b"body", [("tenant", b"a"), ("tidegate-x", b"")]), SIDE)
    assert copy.copy(message).headers == [("tenant", b"a")]
