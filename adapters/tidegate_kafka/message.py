"""A Kafka record as a message, and a message as a copy in a side topic."""

import re
from collections.abc import Mapping
from functools import cached_property

from tidegate.history import NO_HISTORY, PREFIX, History
from tidegate.message import Message, size_of
from tidegate_kafka.protocol import Partition
from tidegate_kafka.records import Header, Headers, Record
lazy from tidegate_kafka.progress import Progress

_ORIGIN = f"{PREFIX}origin"
_TIMESTAMP = f"{PREFIX}timestamp"
_ORIGIN_FORM = re.compile(rb"([A-Za-z0-9._-]{1,249}):(\d{1,10}):(\d{1,19})")
_TIMESTAMP_FORM = re.compile(rb"-?\d{1,19}")


class KafkaMessage(Message):
    """`source`, `partition`, `offset` and `timestamp` are those of the first record, even in a copy."""

    __slots__ = ("_at", "_milliseconds", "_progress", "_weight", "size")

    size: int

    def __init__(self, record: Record, progress: Progress) -> None:
        self.body = body = record.value
        self.key = key = record.key
        self.headers = headers = record.headers
        # `size_of`, less the names of headers. The call would add a twentieth to a quick handler's time.
        size = (len(body) if body else 0) + (len(key) if key else 0)
        if headers:
            for _, value in headers:
                size += len(value) if value else 0
        self.size = size
        self.history = None
        self._progress = progress
        self._at = record.offset
        """The offset in the partition that it was read from, which for a copy is a side topic's."""
        self._milliseconds: int | None = record.timestamp
        self._weight = 1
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
        return _seconds(self._milliseconds)

    def _origin(self) -> tuple[Partition, int]:
        return self._progress.partition, self._at

    def _lasting_headers(self) -> list[Header]:
        """What every copy of it starts with: the producer's headers, its origin and its time."""
        return [*_foreign(self.headers), (_ORIGIN, self.id.encode()), (_TIMESTAMP, self._record_time())]

    def _record_time(self) -> bytes:
        return b"%d" % (-1 if self._milliseconds is None else self._milliseconds)


class _Stored(KafkaMessage):
    """A record of a side topic. One with no usable origin stands for itself.

    Its headers are parsed on demand, since most copies are handled or moved with nobody asking.
    """

    __slots__ = ("__dict__", "_partition", "_stored")

    def __init__(self, record: Record, partition: Partition) -> None:
        self.body = record.value
        self.key = record.key
        self._stored = record.headers
        self.size = size_of(self.body, self.key, self._stored)
        self._partition = partition
        self._at = record.offset
        self._milliseconds = record.timestamp

    @cached_property
    def headers(self) -> Headers:  # type: ignore[override]
        return _foreign(self._stored)

    @property
    def timestamp(self) -> float | None:
        return _seconds(int(self._first_time(dict(self._stored))))

    def _origin(self) -> tuple[Partition, int]:
        if origin := _ORIGIN_FORM.fullmatch(dict(self._stored).get(_ORIGIN) or b""):
            return Partition(origin[1].decode(), int(origin[2])), int(origin[3])
        return self._partition, self._at

    def _lasting_headers(self) -> list[Header]:
        stored = dict(self._stored)
        if not _ORIGIN_FORM.fullmatch(origin := stored.get(_ORIGIN) or b""):
            origin = self.id.encode()
        return [*_foreign(self._stored), (_ORIGIN, origin), (_TIMESTAMP, self._first_time(stored))]

    def _first_time(self, stored: Mapping[str, bytes | None]) -> bytes:
        time = stored.get(_TIMESTAMP) or b""
        return time if _TIMESTAMP_FORM.fullmatch(time) else self._record_time()


class Copy(_Stored):
    """A copy that is to be handled."""

    __slots__ = ()

    def __init__(self, record: Record, partition: Partition) -> None:
        _Stored.__init__(self, record, partition)
        history = History.from_headers(self._stored)
        self.history = None if history == NO_HISTORY else history
        self._weight = 1


class ParkedCopy(_Stored):
    """A redrive or purge with no filter never reads the history."""

    __slots__ = ()

    @cached_property
    def history(self) -> History:  # type: ignore[override]
        return History.from_headers(self._stored)


def _foreign(headers: Headers) -> list[Header]:
    return [header for header in headers if not header[0].startswith(PREFIX)]


def _seconds(milliseconds: int | None) -> float | None:
    return None if milliseconds is None or milliseconds < 0 else milliseconds / 1000


def copy_headers(message: KafkaMessage, history: History) -> list[Header]:
    return message._lasting_headers() + history.to_headers()
