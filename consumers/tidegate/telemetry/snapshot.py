"""The shape of a worker's status. `model_dump_json` and `model_validate_json` carry it between processes."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer

from tidegate.overload.levels import Level, Priority, level_named

NamedLevel = Annotated[
    Level, BeforeValidator(level_named), PlainSerializer(lambda level: level.name.lower(), when_used="json")
]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True)


class DependencyStatus(_Part):
    name: str
    """A handler's private dependency is `handler:NAME`."""
    level: NamedLevel
    cause: str
    """Why the level is raised, as `subject: signal` or `operator`. Empty at NORMAL."""
    limit: int
    ceiling: int
    """The most that `limit` may be: `max_concurrency`, or an operator's figure."""
    in_flight: int
    rate_limit: float | None
    """Calls a second that this process may make."""
    rate_limited: bool
    """Whether work has waited for the rate limit in the last second."""
    breaker_open: bool
    latency: float
    """Recent mean seconds of a successful call."""
    signals: dict[str, float]


class TenantStatus(_Part):
    name: str | None
    """`None` for the messages with no tenant. A long name is cut, and ends in a digest."""
    held: int
    set_aside: int
    stalled: str | None = None
    """If some are set aside for a handler that cannot run: the reason code of its pause."""


class HandlerStatus(_Part):
    name: str
    priority: Priority
    level: NamedLevel
    cause: str
    paused: str | None
    """The reason code: `operator`, `level` or `breaker`."""
    reduced: bool
    """Whether the policy lets it fill only a part of its dependencies' limits."""
    dependencies: list[str]
    """Its private one comes last."""
    running: int
    admitted: int
    handled: int
    mean_time: float
    held_back: dict[str, str]
    """Some of the tenants that may not run now, each with `operator`, `breaker`, `stuck` or `overloaded`."""
    held_back_count: int


class SourceStatus(_Part):
    name: str
    ordered: bool
    owns: bool
    """False for a standby, during a rebalance, and while the source is missing."""
    offered: int
    """Messages delivered. A delayed retry is delivered again; one recalled from a lane is not counted."""
    admitted: int
    """Messages given to a handler, once for each attempt."""
    handled: int
    deferred: dict[str, int]
    """By reason code, as are `parked` and `dropped`."""
    parked: dict[str, int]
    dropped: dict[str, int]
    held: int
    """Messages in memory, running ones included."""
    held_bytes: int
    read_ahead: int
    rate: float
    """Messages handled each second, since an earlier reading."""
    queue_age: float
    """Seconds since the oldest message that waits in memory for its first attempt was produced."""
    backlog: int | None
    """Messages on the broker for this worker, unread, set aside or delayed. `None` while unknown."""
    set_aside: int
    troubles: dict[str, str]
    """The faults that stand now, by reason code, with their details."""
    tenants: list[TenantStatus]
    """The heaviest few, heaviest first."""
    handlers: list[HandlerStatus]


class Status(_Part):
    group: str
    at: float
    """Seconds since 1970."""
    level: NamedLevel
    """That of the process, or an operator's override. A dependency's or a handler's may be higher."""
    cause: str
    signals: dict[str, float]
    connected: bool
    stopping: bool
    dependencies: list[DependencyStatus]
    sources: list[SourceStatus]
