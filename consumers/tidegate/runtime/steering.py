"""Applies the policy table, and operators' pauses, to each route."""

import logging
from collections.abc import Collection, Mapping, Sequence

from tidegate.dependencies.bulkhead import Bulkhead
from tidegate.overload.governor import Governor
from tidegate.overload.levels import PRIORITIES
from tidegate.overload.policy import REDUCED_SHARE
from tidegate.reasons import Reason
from tidegate.scheduling.route import Route
from tidegate.scheduling.scheduler import Scheduler

log = logging.getLogger("tidegate")

# Running work is not pre-empted, so this share of a limit is kept free while urgent work is about.
_URGENT_RESERVE = 0.1


class Steering:
    def __init__(self, governor: Governor, scheduler: Scheduler) -> None:
        self.paused_sources: Collection[str] = ()
        """Paused by an operator."""
        self.paused_tenants: Mapping[str, Collection[bytes | None]] = {}
        """The same, by source."""
        self._governor = governor
        self._scheduler = scheduler
        self._handled: dict[Route, int] = {}

    def observe(self, routes: Sequence[Route], now: float) -> None:
        """Note who wants each dependency, and how long their work has waited."""
        for bulkhead in self._governor.bulkheads.values():
            bulkhead.waiting = 0
        for route in routes:
            held = len(route.holding.held) if hasattr(route, "holding") else 0
            if held or route.handled != self._handled.get(route, 0):
                self._handled[route] = route.handled
                for bulkhead in route.bulkheads:
                    bulkhead.waiting += held
                    if route.paused is not Reason.OPERATOR:
                        bulkhead.wanted[route.rank] = now
                if any(other.rank > route.rank and _share(route, other) for other in routes):
                    ring = () if route.paused else route.queue.ring
                    age = now - min((tenant.ready[0].arrived for tenant in ring), default=now)
                    # Waiting for its own limit or keys, it would gain nothing from others' yielding.
                    contends = any(_contended(bulkhead, now) for bulkhead in route.bulkheads[:-1])
                    self._governor.classifier.read(_queue(route), {"queue_age": age if contends else 0}, now)

    def subjects(self, route: Route, routes: Sequence[Route]) -> list[str]:
        """Whose levels a route takes on: its dependencies', and the queues above it that share one."""
        above = [_queue(other) for other in routes if other.rank < route.rank and _share(route, other)]
        return [bulkhead.name for bulkhead in route.bulkheads] + above

    def steer(self, route: Route, subjects: Sequence[str], now: float) -> None:
        governor = self._governor
        route.level = governor.level(subjects)
        route.policy = governor.policy[route.level]
        priority = PRIORITIES[route.rank]
        action = governor.action(route.level, route.rank, route.bulkheads)
        share = REDUCED_SHARE if action == "reduced" else 1.0
        route.needs = [
            (one, min(share, 1 - _URGENT_RESERVE) if route.rank and one.wanted_above(1, now) else share)
            for one in route.bulkheads
        ]
        route.paused_tenants = self.paused_tenants.get(route.source, ())
        route.set_gate()
        paused = Reason.LEVEL if action == "pause" else None
        if route.source in self.paused_sources:
            paused = Reason.OPERATOR
        if paused is not route.paused:
            route.paused = paused
            name = f"{route.handler.name!r} on {route.source!r}"
            if paused is None:
                log.info("Resumed %s at %s", name, route.level)
            else:
                self._scheduler.delist(route)
                why = f"{priority} at {route.level}, from {governor.cause(subjects)}"
                log.warning(
                    "Paused %s (%s)", name, paused if paused is Reason.OPERATOR else f"{paused}: {why}"
                )


def _queue(route: Route) -> str:
    return f"queue:{route.source}:{route.handler.name}"


def _share(route: Route, other: Route) -> bool:
    return any(bulkhead in other.bulkheads for bulkhead in route.bulkheads)


def _contended(bulkhead: Bulkhead, now: float) -> bool:
    return bulkhead.calls.saturated or now - bulkhead.rate_limited < 1
