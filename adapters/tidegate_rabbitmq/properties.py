"""A message's encoded properties, read so that no producer can make the reading fail."""

import contextlib
import functools
import struct
from collections.abc import Iterable
from typing import Any

from pika import BasicProperties, data
from pika.exceptions import AMQPError

Headers = list[tuple[Any, Any]]

_UNREADABLE = (AMQPError, IndexError, ValueError, struct.error)
# The first byte of the flags covers content type, content encoding and headers, which come in that order.
_TEXTS = (0x80, 0x40)
_HEADERS = 0x20
# The flags and value of delivery mode 2, which follows the headers.
_PERSISTENT_FLAGS, _PERSISTENT = b"\x30\x00", b"\x02"


def _table(encoded: bytes) -> tuple[int, int]:
    """Where the header table starts and ends, its length included."""
    start = 2
    for flag in _TEXTS:
        if encoded[0] & flag:
            start += 1 + encoded[start]
    if not encoded[0] & _HEADERS:
        return start, start
    return start, start + 4 + int.from_bytes(encoded[start : start + 4])


def read_headers(encoded: bytes) -> Headers:
    """In order and with repeats, up to the first that cannot be read."""
    try:
        start, end = _table(encoded)
    except IndexError:
        return []
    return decode_entries(encoded, start + 4, end)


def decode_entries(encoded: bytes, at: int, end: int) -> Headers:
    headers: Headers = []
    try:
        while at < end:
            name, at = data.decode_short_string(encoded, at)
            value, at = data.decode_value(encoded, at)
            headers.append((name, value))
    except _UNREADABLE:
        pass
    return headers


def encode_entries(headers: Iterable[tuple[str, bytes]]) -> bytes:
    return b"".join([_entry_head(name, len(value)) + value for name, value in headers])


@functools.lru_cache(maxsize=1024)
def _entry_head(name: str, size: int) -> bytes:
    pieces: list[bytes] = []
    data.encode_short_string(pieces, name)
    return b"".join([*pieces, b"x", size.to_bytes(4)])


def read_properties(encoded: bytes) -> BasicProperties:
    """Everything but the headers."""
    properties = BasicProperties()
    with contextlib.suppress(*_UNREADABLE):
        start, end = _table(encoded)
        properties.decode(bytes([encoded[0] & ~_HEADERS]) + encoded[1:start] + encoded[end:])
    return properties


def find_number(encoded: bytes, name: bytes) -> int | None:
    """A header that the broker added, found even after one that cannot be read."""
    at = encoded.rfind(bytes([len(name)]) + name)
    with contextlib.suppress(*_UNREADABLE):
        if at >= 0 and isinstance(value := data.decode_value(encoded, at + 1 + len(name))[0], int):
            return value
    return None


def persistent(entries: bytes = b"", others: BasicProperties | None = None) -> bytes:
    """The properties of a persistent message with these encoded headers."""
    table = len(entries).to_bytes(4) + entries
    if others is None:
        return _PERSISTENT_FLAGS + table + _PERSISTENT
    others.delivery_mode = 2
    encoded = b"".join(others.encode())
    start, _ = _table(encoded)
    return bytes([encoded[0] | _HEADERS]) + encoded[1:start] + table + encoded[start:]
