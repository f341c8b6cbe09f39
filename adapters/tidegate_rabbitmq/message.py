"""A delivery, decoded only as far as it is used."""

import hashlib
from typing import Any

from pika import BasicProperties

from tidegate.history import PREFIX
from tidegate.message import Message
from tidegate_rabbitmq.properties import Headers, find_number, read_headers, read_properties
lazy from tidegate_rabbitmq.feed import Feed

KEY_HEADER = f"{PREFIX}key"
_BROKERS_OWN = {"x-delivery-count", "x-acquired-count", "x-stream-offset"}
# In seconds, this is the year 5138. Producers that pass it meant ms, µs or ns.
_LATEST = 1e11


class RabbitMessage(Message):
    """Adds `exchange`, `routing_key` and `properties`, all as the producer sent them."""

    __slots__ = (
        "_headers",
        "_key",
        "deliveries",
        "encoded",
        "feed",
        "lane",
        "mark",
        "queue",
        "redelivered",
        "route",
        "tag",
    )

    body: bytes
    feed: Feed
    queue: str
    lane: bytes | None
    """The lane that it was set aside in. Set only on deliveries from side queues."""
    _key: bytes | None

    def __init__(self, tag: int, redelivered: bool, route: bytes) -> None:
        self.tag = tag
        self.redelivered = redelivered
        """Whether it was delivered before, and nothing stored explains why it is back."""
        self.deliveries = 0
        """How often a quorum queue delivered it before."""
        self.route = route
        """The exchange and the routing key, each after a byte of length."""
        self.encoded = b""
        self.body = b""
        self.history = None
        self.mark: str | None = None
        """The fingerprint, once something has needed it."""
        self._headers: Headers | None = None

    @property
    def source(self) -> str:
        return self.queue

    @property
    def exchange(self) -> str:
        return self.route[1 : 1 + self.route[0]].decode(errors="surrogateescape")

    @property
    def routing_key(self) -> str:
        return self.route[2 + self.route[0] :].decode(errors="surrogateescape")

    @property
    def headers(self) -> Headers:  # type: ignore[override]
        return self._decode() if self._headers is None else self._headers

    @property
    def key(self) -> bytes | None:  # type: ignore[override]
        if self._headers is None and b"tidegate-key" in self.encoded:
            self._decode()
        if self._headers is not None and self._key is not None:
            return self._key
        return self.route[2 + self.route[0] :] or None

    @property
    def properties(self) -> BasicProperties:
        """`content_type`, `correlation_id`, `reply_to` and the rest. Text that is not UTF-8 is bytes."""
        properties = read_properties(self.encoded)
        properties.headers = dict(self.headers) or None
        return properties

    @property
    def id(self) -> str | None:
        found = read_properties(self.encoded).message_id
        return found.decode(errors="backslashreplace") if isinstance(found, bytes) else found

    @property
    def timestamp(self) -> float | None:
        stamp: float | None = read_properties(self.encoded).timestamp
        if stamp is None:
            return None
        while stamp >= _LATEST:
            stamp /= 1000
        return float(stamp)

    @property
    def size(self) -> int:
        return len(self.body) + len(self.encoded)

    def fingerprint(self) -> str:
        """The same on every delivery. Messages that are alike in every byte share it."""
        if self.mark is None:
            digest = hashlib.sha256(self.route)
            digest.update(b"".join(read_properties(self.encoded).encode()))
            digest.update(ascii((self.key, self.headers)).encode())
            digest.update(self.body)
            self.mark = digest.hexdigest()[:20]
        return self.mark

    def stream_offset(self) -> int:
        return find_number(self.encoded, b"x-stream-offset") or 0

    def count_deliveries(self) -> None:
        """Read `deliveries`. Only on a redelivery is the header sure to be this queue's."""
        self.deliveries = find_number(self.encoded, b"x-delivery-count") or 0

    def _decode(self) -> Headers:
        self._key = None
        headers: list[tuple[Any, Any]] = []
        for name, value in read_headers(self.encoded):
            if isinstance(name, bytes):
                name = name.decode(errors="surrogateescape")
            if name == KEY_HEADER and isinstance(value, bytes):
                self._key = value
            elif name not in _BROKERS_OWN and not name.startswith(PREFIX):
                headers.append((name, value))
        self._headers = headers
        return headers
