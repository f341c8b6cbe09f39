"""Error codes, and the request versions that aiokafka lacks."""

import functools
from collections.abc import Iterable, Mapping
from io import BytesIO
from typing import Any, ClassVar, NamedTuple

from aiokafka.errors import IncompatibleBrokerVersion, for_code
from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.fetch import FetchRequest_v10
from aiokafka.protocol.group import HeartbeatResponse_v1
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Int64, Schema, String

from tidegate.errors import BrokerError

OUT_OF_RANGE = 1
UNKNOWN_TOPIC = 3
NO_LEADER = 5
TIMED_OUT = 7
METADATA_TOO_LARGE = 12
NO_COORDINATOR = 15
NOT_COORDINATOR = 16
ILLEGAL_GENERATION = 22
INCONSISTENT_PROTOCOL = 23
UNKNOWN_MEMBER = 25
SESSION_REFUSED = 26
REBALANCING = 27
TOPIC_DENIED = 29
TOPIC_EXISTS = 36
TOO_MANY_REPLICAS = 38
MEMBER_ID_REQUIRED = 79
FENCED_INSTANCE = 82
NETWORK = 13

READ_UNCOMMITTED = 0

# Codes that are newer than aiokafka's table, which also takes some passing faults for lasting ones.
_NAMES = {
    74: "FENCED_LEADER_EPOCH",
    75: "UNKNOWN_LEADER_EPOCH",
    78: "OFFSET_NOT_AVAILABLE",
    81: "GROUP_MAX_SIZE_REACHED",
    87: "INVALID_RECORD",
    100: "UNKNOWN_TOPIC_ID",
    103: "INCONSISTENT_TOPIC_ID",
}
_PASSING = {8, 9, NETWORK, 74, 75, 78, 100, 103}


class Partition(NamedTuple):
    topic: str
    number: int

    def __str__(self) -> str:
        return f"partition {self.number} of {self.topic!r}"


class KafkaError(BrokerError):
    """A request that failed, with Kafka's code for the cause."""

    def __init__(self, code: int, what: str, cause: str | None = None) -> None:
        known = for_code(code)
        super().__init__(f"{what}: {cause or _NAMES.get(code, f'{known.message} ({code})')}")
        self.code = code
        self.passing: bool = known.retriable or code in _PASSING
        """Whether the same request may work a moment later."""


def check(code: int, what: str, cause: str | None = None) -> None:
    if code:
        raise KafkaError(code, what, cause)


def by_topic[T](rows: Iterable[tuple[str, T]]) -> list[tuple[str, list[T]]]:
    """The nesting that every request uses."""
    topics: dict[str, list[T]] = {}
    for topic, row in rows:
        topics.setdefault(topic, []).append(row)
    return list(topics.items())


class _Fixed:
    """A request in one version only, built from that version's fields."""

    STRUCT: ClassVar[Any]

    def __init__(self, *fields: object) -> None:
        self._fields = fields

    def prepare(self, versions: Mapping[int, tuple[int, int]]) -> Any:
        """Called by aiokafka's connection, with the versions that its broker speaks."""
        oldest, newest = versions.get(self.STRUCT.API_KEY, (0, -1))
        if not oldest <= self.STRUCT.API_VERSION <= newest:
            raise IncompatibleBrokerVersion
        return self.STRUCT(*self._fields)


_TEXT = CompactString("utf-8")
_TOPIC_ID = ("id_high", Int64), ("id_low", Int64)


class _MetadataResponse(Response):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 10
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        (
            "brokers",
            CompactArray(
                ("node", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT), tagged_fields=()
            ),
        ),
        ("cluster_id", _TEXT),
        ("controller_id", Int32),
        (
            "topics",
            CompactArray(
                ("error_code", Int16),
                ("name", _TEXT),
                *_TOPIC_ID,
                ("is_internal", Boolean),
                (
                    "partitions",
                    CompactArray(
                        ("error_code", Int16),
                        ("partition", Int32),
                        ("leader", Int32),
                        ("leader_epoch", Int32),
                        ("replicas", CompactArray(Int32)),
                        ("in_sync", CompactArray(Int32)),
                        ("offline", CompactArray(Int32)),
                        tagged_fields=(),
                    ),
                ),
                ("operations", Int32),
                tagged_fields=(),
            ),
        ),
        ("operations", Int32),
        tagged_fields=(),
    )

    @classmethod
    def decode(cls, data: BytesIO) -> Any:
        return _decode_metadata(data.read())


@functools.lru_cache(maxsize=8)
def _decode_metadata(data: bytes) -> Any:
    """Replies seldom differ, and one about 50 sources would stop the loop for 10 ms."""
    return _MetadataResponse(*_MetadataResponse.SCHEMA.decode(BytesIO(data)))


class _Metadata(RequestStruct):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 10
    RESPONSE_TYPE = _MetadataResponse
    SCHEMA = Schema(
        ("topics", CompactArray(*_TOPIC_ID, ("name", _TEXT), tagged_fields=())),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_operations", Boolean),
        ("include_topic_operations", Boolean),
        tagged_fields=(),
    )


class MetadataRequest(_Fixed):
    """Version 10 (Kafka 2.8) has topic ids, which tell a recreated topic from the old one."""

    STRUCT = _Metadata

    def __init__(self, topics: Iterable[str] | None) -> None:
        super().__init__(None if topics is None else [(0, 0, name) for name in topics], False, False, False)


class _Heartbeat(RequestStruct):  # type: ignore[misc]
    API_KEY = 12
    API_VERSION = 3
    RESPONSE_TYPE = HeartbeatResponse_v1
    SCHEMA = Schema(
        ("group", String("utf-8")),
        ("generation", Int32),
        ("member_id", String("utf-8")),
        ("group_instance_id", String("utf-8")),
    )


class HeartbeatRequest(_Fixed):
    """Version 3 names a static member, so that the broker can say when another process has its id."""

    STRUCT = _Heartbeat


class FetchRequest(_Fixed):
    """With a fetch session, in which only what changed is sent, either way."""

    STRUCT = FetchRequest_v10
