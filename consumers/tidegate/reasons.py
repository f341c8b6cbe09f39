"""Reason codes: why a message was deferred, parked or dropped, or why a source is not running."""

from enum import StrEnum


class Reason(StrEnum):
    # Deferred, with an attempt charged
    ERROR = "error"
    TIMEOUT = "timeout"

    # Deferred, with nothing charged
    REQUESTED = "requested"
    OVERLOADED = "overloaded"
    REFUSED = "refused"
    OUTAGE = "outage"

    # Parked or dropped
    REJECTED = "rejected"
    INVALID = "invalid"
    EXHAUSTED = "exhausted"
    UNRETRYABLE = "unretryable"
    UNROUTED = "unrouted"
    EXPIRED = "expired"
    COSTLY = "costly"
    CRASH = "crash"
    RETENTION = "retention"

    # A source or handler is paused
    LEVEL = "level"
    BREAKER = "breaker"
    OPERATOR = "operator"
    STUCK = "stuck"

    # Trouble that lasts until it is cleared
    DISCONNECTED = "disconnected"
    MISSING_SOURCE = "missing_source"
    UNREADABLE = "unreadable"
    COPY_REFUSED = "copy_refused"
    STATE_FULL = "state_full"
    LANES_FULL = "lanes_full"
    PARKING_BUDGET = "parking_budget"


PARKED = (
    *(Reason.REJECTED, Reason.INVALID, Reason.EXHAUSTED, Reason.UNRETRYABLE),
    *(Reason.UNROUTED, Reason.EXPIRED, Reason.COSTLY, Reason.CRASH),
)
