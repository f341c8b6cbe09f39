"""Every metric: its name after `tidegate_`, its type, its labels besides `group`, and its meaning."""

from typing import Literal, NamedTuple

from tidegate.reasons import Reason


class Metric(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    labels: tuple[str, ...]
    meaning: str
    highest: bool = False
    """Whether sources that share the label `(other)` report their highest value rather than their sum."""


_SOURCE, _DEPENDENCY = ("source",), ("dependency",)
_REASON, _HANDLER = ("source", "reason"), ("source", "handler", "priority")

METRICS = {
    "process_level": Metric("gauge", (), "Level of the process, or an operator's: 0 is normal, 4 critical."),
    "signal": Metric("gauge", ("subject", "signal"), "Latest reading, for `process` or a dependency."),
    "connected": Metric("gauge", (), "1 while the broker can be reached."),
    "loop_stalled_seconds": Metric("gauge", (), "Time since the control loop last ran. Up to 0.1 is normal."),
    "offered_total": Metric(
        "counter", _SOURCE, "Messages delivered by the broker, delayed retries included."
    ),
    "deferred_total": Metric("counter", _REASON, "Messages put off until later."),
    "parked_total": Metric("counter", _REASON, "Messages parked."),
    "dropped_total": Metric(
        "counter", _REASON, "Messages discarded by a setting, or by the broker's retention."
    ),
    "backlog_messages": Metric(
        "gauge", _SOURCE, "This worker's unfinished messages: unread, set aside, delayed or held."
    ),
    "set_aside_messages": Metric("gauge", _SOURCE, "The part of the backlog that waits in lanes."),
    "held_messages": Metric("gauge", _SOURCE, "The part of the backlog that is in memory."),
    "held_bytes": Metric("gauge", _SOURCE, "Size of the messages in memory."),
    "read_ahead_messages": Metric("gauge", _SOURCE, "How many messages from the source may be in memory."),
    "queue_age_seconds": Metric(
        "gauge", _SOURCE, "Age of the oldest message in memory that has not started yet.", highest=True
    ),
    "source_owned": Metric(
        "gauge", _SOURCE, "1 if this worker reads the source, 0 for a standby.", highest=True
    ),
    "source_trouble": Metric(
        "gauge", _REASON, "1 for each fault that stands. Absent otherwise.", highest=True
    ),
    "tenant_backlog_messages": Metric(
        "gauge", ("source", "tenant"), "Held and set-aside messages of the heaviest tenants."
    ),
    "admitted_total": Metric("counter", _HANDLER, "Messages given to the handler, once for each attempt."),
    "handled_total": Metric("counter", _HANDLER, "Messages that the handler finished."),
    "handler_seconds": Metric("histogram", _HANDLER, "Time of the handler's successful calls."),
    "handler_running": Metric("gauge", _HANDLER, "Messages in the handler now."),
    "handler_level": Metric("gauge", _HANDLER, "The level that decides the handler's policy.", highest=True),
    "handler_paused": Metric("gauge", (*_HANDLER, "reason"), "1 while paused for that reason.", highest=True),
    "handler_tenants_held_back": Metric(
        "gauge", _HANDLER, "Tenants that are paused, failing, stuck or told to wait."
    ),
    "dependency_level": Metric("gauge", _DEPENDENCY, "Level of the dependency."),
    "dependency_limit": Metric("gauge", _DEPENDENCY, "Most permits in use at once, as of now."),
    "dependency_in_flight": Metric("gauge", _DEPENDENCY, "Permits in use."),
    "dependency_rate_limit": Metric(
        "gauge", _DEPENDENCY, "This worker's share of the rate, in calls a second."
    ),
    "dependency_breaker_open": Metric("gauge", _DEPENDENCY, "1 while only probes get through."),
    "dependency_call_seconds": Metric("histogram", _DEPENDENCY, "Time of successful calls."),
    "dependency_failures_total": Metric(
        "counter",
        ("dependency", "reason"),
        "Calls that failed, timed out, were pushed back or got no permit.",
    ),
}

# These start at 0, because `increase` cannot see the first event of a series that begins with it.
DEFERRED = (Reason.ERROR, Reason.TIMEOUT, Reason.REQUESTED, Reason.OVERLOADED, Reason.REFUSED, Reason.OUTAGE)
DROPPED = (Reason.UNROUTED, Reason.EXPIRED, Reason.RETENTION)
PAUSED = (Reason.LEVEL, Reason.BREAKER, Reason.OPERATOR, Reason.STUCK)
