"""Stored formats: what is written is read back, and anything else is harmless."""

import json

from hypothesis import given
from hypothesis import strategies as st

from tidegate.history import History
from tidegate_rabbitmq import copies, fleet, lane, replay, tail
from tidegate_rabbitmq.message import RabbitMessage
from tidegate_rabbitmq.properties import encode_entries, persistent

ROUTE = b"\x06orders\x04paid"
histories = st.tuples(st.integers(0, 99), st.floats(0, 1e10), st.text(max_size=99)).map(
    lambda drawn: History(attempts=drawn[0], due=drawn[1], error=drawn[2])
)
documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["name", "ahead", "key", "value", "queue", "next", "stop", "open"]), inner
        )
    ),
)


def delivery(properties, body, route=ROUTE):
    message = RabbitMessage(1, False, route)
    message.encoded, message.body = properties, body
    return message


def seen(message):
    return message.id, message.key, message.timestamp, message.routing_key, repr(message.headers)


@given(
    st.binary() | st.just(bytes(5000)),
    st.binary(),
    st.none() | histories,
    st.none() | st.binary() | st.just(bytes(200_000)),
    st.none() | st.floats(0, 1e10),
)
def test_a_copy_is_read_back_exactly(properties, body, history, name, parked_at):
    original = delivery(properties, body)
    stored = copies.wrap(original, history, lane=name, parked_at=parked_at)
    copy = delivery(*stored, route=b"\x00\x04side")
    copies.unwrap(copy)
    assert (copy.encoded, copy.body, copy.route, copy.lane) == (properties, body, ROUTE, name)
    assert copy.history == history
    assert seen(copy) == seen(original)
    assert copy.fingerprint() != original.fingerprint()
    assert len(stored.properties) < 8192 - 1024


def test_the_first_format_of_a_copy_is_still_read():
    headers = [
        ("tidegate-copy", b"1"),
        ("tidegate-id", b"00ff"),
        ("tidegate-route", ROUTE),
        ("tidegate-properties", b"\x00\x80\x02m1"),
        ("tidegate-format", b"1"),
        ("tidegate-attempts", b"3"),
    ]
    copy = delivery(persistent(encode_entries(headers)), b"body", route=b"\x00\x04side")
    copies.unwrap(copy)
    assert (copy.id, copy.exchange, copy.key, copy.history) == ("m1", "orders", b"paid", History(3))

    newer = delivery(persistent(encode_entries([("tidegate-copy", b"2"), *headers[1:]])), b"body")
    assert copies.unwrap(newer) == {}
    assert (newer.body, newer.history) == (b"body", None)


@given(st.data(), st.binary(min_size=1))
def test_a_damaged_copy_keeps_its_body(data, body):
    stored = bytearray(copies.wrap(delivery(persistent(), body), History(1), lane=b"a").properties)
    stored[data.draw(st.integers(0, len(stored) - 1))] = data.draw(st.integers(0, 255))
    copy = delivery(bytes(stored), body)
    copies.unwrap(copy)
    seen(copy)
    assert copy.body == body
    assert copy.fingerprint()


@given(st.integers(0, 1000))
def test_a_fingerprint_ignores_the_delivery_count(count):
    mine = encode_entries([("mine", b"1")])
    counted = mine + b"\x10x-delivery-countl" + count.to_bytes(8)
    first, again, other = (
        delivery(persistent(mine), b"1"),
        delivery(persistent(counted), b"1"),
        delivery(persistent(mine), b"2"),
    )
    assert first.fingerprint() == again.fingerprint() != other.fingerprint()


@given(st.text(min_size=1), st.none() | st.binary(), st.booleans())
def test_a_broadcast_is_read_back_exactly(key, value, keep):
    stored = tail.encode(fleet.to_record(key, value, keep)).body
    assert fleet.from_record(tail.decode(stored)) == (key, value)


@given(st.binary() | documents.map(lambda document: json.dumps(document).encode()) | st.just(b"[" * 100_000))
def test_a_foreign_record_is_empty(body):
    assert tail.decode(body) == {}
    assert tail.decode(b'{"format":2,"key":"a","value":null}') == {}


@given(documents)
def test_any_stored_value_is_read_or_passed_over(document):
    name, ahead = lane.read_record(document)
    assert isinstance(name, bytes) or not ahead
    if isinstance(document, dict) and (item := fleet.from_record(document)):
        assert item[0] == document["key"]
    if replay.is_checkpoint(document):
        assert min(document["next"], document["stop"], *document["open"]) >= 0
