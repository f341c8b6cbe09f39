"""A message as its producer sent it."""

from collections.abc import Sequence
from operator import length_hint
from typing import Any

from tidegate.history import History


class Message:
    """One record or delivery. It looks the same after a delay, a redrive or a replay.

    Each adapter has a subclass that fills the four slots and works out the properties on demand.
    """

    __slots__ = ("body", "headers", "history", "key")

    body: bytes | None
    """`None` for a Kafka tombstone."""
    key: bytes | None
    """Kafka's record key. On RabbitMQ, the key given to `app.publish`, else the routing key."""
    headers: Sequence[tuple[str, Any]]
    """In order, with repeats. Values are bytes or `None` on Kafka, and keep their type on RabbitMQ."""
    history: History | None
    """What was stored about earlier attempts; `None` when nothing was."""

    @property
    def source(self) -> str:
        """The topic or queue that the message was first read from."""
        raise NotImplementedError

    @property
    def id(self) -> str | None:
        """The idempotency key: `topic:partition:offset` on Kafka, the `message_id` on RabbitMQ."""
        raise NotImplementedError

    @property
    def timestamp(self) -> float | None:
        """When it was produced, in seconds since 1970, if the producer or broker said."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        """About how many bytes its body, key and headers have. This is what counts against `buffer_bytes`."""
        return size_of(self.body, self.key, self.headers)

    def header(self, name: str) -> Any:
        """The last value of that header, or `None`."""
        for found, value in reversed(self.headers):
            if found == name:
                return value
        return None

    def __repr__(self) -> str:
        # Never the body, key or headers: a repr ends up in logs.
        return f"<Message from {self.source!r}, {len(self.body or b'')} bytes>"


def size_of(body: bytes | None, key: bytes | None, headers: Sequence[tuple[str, Any]]) -> int:
    size = (len(body) if body else 0) + (len(key) if key else 0)
    for name, value in headers:
        size += len(name) + length_hint(value)
    return size
