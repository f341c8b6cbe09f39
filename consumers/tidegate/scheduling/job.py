"""A held message and the scheduler's notes on it."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any, Self

from tidegate.history import History
from tidegate.message import Message
lazy from tidegate.scheduling.holding import Holding
lazy from tidegate.scheduling.lanes import Lane
lazy from tidegate.scheduling.route import Route
lazy from tidegate.scheduling.tenants import Tenant

UNDECODED: Any = object()


class Job:
    __slots__ = (
        "arrived",
        "body",
        "busy",
        "company",
        "history",
        "holding",
        "key",
        "lane",
        "message",
        "queue",
        "route",
        "size",
        "tenant",
        "timer",
    )

    message: Message
    route: Route
    tenant: bytes | None
    key: bytes | None
    """With the tenant's name before it."""
    holding: Holding
    arrived: float
    size: int
    history: History | None
    body: Any
    busy: bool
    """Running, or being stored. A job that is not busy may be set aside or given back."""
    queue: Tenant
    """The tenant's queue, from the time that the job is first ready."""
    lane: Lane | None
    """The lane that it was recalled from."""
    timer: asyncio.TimerHandle | None
    """Set while it waits for its due time."""
    company: int
    """The largest batch that it may be part of, or 0 for any."""

    @classmethod
    def many(
        cls,
        messages: Iterable[Message],
        routes: Iterable[Route],
        tenants: Iterable[bytes | None],
        keys: Iterable[bytes | None],
        holding: Holding,
        arrived: float,
    ) -> list[Self]:
        """The only constructor. A call for each job would cost a third more."""
        jobs = []
        for message, route, tenant, key in zip(messages, routes, tenants, keys, strict=False):
            job = cls()
            job.message = message
            job.route = route
            job.tenant = tenant
            # Two pairs that join to the same bytes would only be ordered more strictly than they need.
            job.key = key if tenant is None or key is None else tenant + b"\0" + key
            job.holding = holding
            job.arrived = arrived
            job.size = len(message.body or b"")
            job.history = message.history
            job.body = UNDECODED
            job.busy = False
            job.lane = job.timer = None
            job.company = 0
            jobs.append(job)
        return jobs

    @property
    def members(self) -> Sequence[Job]:
        """The jobs that one call of the handler covers."""
        return (self,)
