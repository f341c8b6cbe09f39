"""A stored record, and one delivery of it."""

from typing import NamedTuple

from tidegate.history import History
from tidegate.message import Message


class Record(NamedTuple):
    serial: int
    """Its place in the whole source, across partitions."""
    source: str
    partition: int
    offset: int
    timestamp: float
    body: bytes | None
    key: bytes | None
    headers: tuple[tuple[str, bytes | None], ...]


class MemoryMessage(Message):
    """Each delivery is a new object, so that one from an earlier epoch can settle nothing."""

    __slots__ = ("lane", "order", "record", "stored")

    def __init__(self, record: Record, history: History | None = None, order: int = 0) -> None:
        self.body = record.body
        self.key = record.key
        self.headers = record.headers
        self.history = history
        self.record = record
        self.stored = history
        """The history that its next delivery comes with."""
        self.order = order
        """Its place among its partition's first deliveries."""
        self.lane: bytes | None = None
        """The lane that it was recalled from."""

    def again(self) -> MemoryMessage:
        return MemoryMessage(self.record, self.stored, self.order)

    @property
    def source(self) -> str:
        return self.record.source

    @property
    def id(self) -> str:
        return f"{self.record.source}:{self.record.partition}:{self.record.offset}"

    @property
    def timestamp(self) -> float:
        return self.record.timestamp
