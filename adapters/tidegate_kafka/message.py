"""A Kafka record as a message, and a message as a copy in a side topic."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tidegate.history import NO_HISTORY, PREFIX, History
from tidegate.message import Message
from tidegate_kafka.protocol import Partition
from tidegate_kafka.records import Headers, Record

if TYPE_CHECKING:
    from tidegate_kafka.progress import Progress

_ORIGIN = f"{PREFIX}origin"
_TIMESTAMP = f"{PREFIX}timestamp"
_ORIGIN_FORM = re.compile(rb"([A-Za-z0-9._-]{1,249}):(\d{1,10}):(\d{1,19})")
_TIMESTAMP_FORM = re.compile(rb"-?\d{1,19}")


class KafkaMessage(Message):
    """`source`, `partition`, `offset` and `timestamp` are those of the first record, even in a copy."""

    __slots__ = ("_at", "_milliseconds", "_progress", "_weight")

    _progress: "Progress"
    _at: int
    """The offset in the partition that it was read from, which for a copy is a side topic's."""
    _milliseconds: int | None
    _weight: int
    """What it takes of the read-ahead: 1, or 0 if it was recalled."""

    @property
    def source(self) -> str:
        return self._origin()[0].topic

    @property
    def partition(self) -> int:
        return self._origin()[0].number

    @property
    def offset(self) -> int:
        return self._origin()[1]

    @property
    def id(self) -> str:
        (topic, number), offset = self._origin()
        return f"{topic}:{number}:{offset}"

    @property
    def timestamp(self) -> float | None:
        milliseconds = self._milliseconds
        return None if milliseconds is None or milliseconds < 0 else milliseconds / 1000

    def _origin(self) -> tuple[Partition, int]:
        return self._progress.partition, self._at


class Copy(KafkaMessage):
    __slots__ = ("_first",)

    def __init__(self, record: Record, partition: Partition) -> None:
        """Read a record of a side topic. One with no usable origin stands for itself."""
        own, foreign = {}, []
        for name, value in record.headers:
            if name.startswith(PREFIX):
                own[name] = value or b""
            else:
                foreign.append((name, value))
        origin = _ORIGIN_FORM.fullmatch(own.get(_ORIGIN, b""))
        timestamp = _TIMESTAMP_FORM.fullmatch(own.get(_TIMESTAMP, b""))
        history = History.from_headers(own.items())
        self.body = record.value
        self.key = record.key
        self.headers = foreign
        self.history = None if history == NO_HISTORY else history
        self._at = record.offset
        self._weight = 1
        self._milliseconds = int(timestamp[0]) if timestamp else record.timestamp
        self._first = partition, record.offset
        if origin:
            self._first = Partition(origin[1].decode(), int(origin[2])), int(origin[3])

    def _origin(self) -> tuple[Partition, int]:
        return self._first


def wrap(records: Iterable[Record], progress: "Progress") -> list[KafkaMessage]:
    """The hot path: a constructor call would double its cost."""
    messages = []
    for record in records:
        message = KafkaMessage()
        message.body = record.value
        message.key = record.key
        message.headers = record.headers
        message.history = None
        message._progress = progress
        message._at = record.offset
        message._weight = 1
        message._milliseconds = record.timestamp
        messages.append(message)
    return messages


def copy_headers(message: KafkaMessage, history: History) -> Headers:
    milliseconds = -1 if message._milliseconds is None else message._milliseconds
    own = [(_ORIGIN, message.id.encode()), (_TIMESTAMP, b"%d" % milliseconds), *history.to_headers()]
    return [header for header in message.headers if not header[0].startswith(PREFIX)] + own
