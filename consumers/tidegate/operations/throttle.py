"""A replay's own brake: a bulkhead on all its routes, for the rate it was given and for live work's sake."""

from tidegate.dependencies.rate import Bucket
from tidegate.operations.courtesy import Courtesy
from tidegate.operations.peers import BEAT_EVERY
from tidegate.runtime.engine import Engine
from tidegate.runtime.intake import Intake
from tidegate.settings import DependencySettings

THROTTLE = "replay:throttle"
_OPEN = 1_000_000


class Throttle:
    def __init__(self, engine: Engine, intake: Intake, rate: float | None) -> None:
        now = self._began = engine.clock.now()
        self._routes = intake.routes
        self._courtesy: Courtesy | None = Courtesy(now)
        settings = DependencySettings(adaptive=False, max_concurrency=_OPEN)
        own = self._bulkhead = engine.governor.add(THROTTLE, settings, measured=False)
        own.limit = own.ceiling = self._courtesy.limit
        own.on_room = engine.workers.wake
        if rate is not None:
            own.bucket, own.guarded = Bucket(rate, now), True
        for route in intake.routes:
            route.bulkheads.insert(-1, own)
            route.full_needs = [*route.full_needs, (own, 1.0)]
        engine.governor.before_tick.append(self._tick)

    def _tick(self, now: float) -> None:
        own, routes = self._bulkhead, self._routes
        shared = any(one.wanted_above(route.rank, now) for route in routes for one in route.bulkheads)
        # Until their beats have had time to come, there may be live workers.
        if not shared and now - self._began > BEAT_EVERY:
            self._courtesy = None
        elif self._courtesy is None:
            self._courtesy = Courtesy(now, own.in_flight)
        else:
            times = [time for one in {route.whole_call for route in routes} for time in one.calls.latencies]
            self._courtesy.update(times, max(route.mean_time for route in routes), own.calls.saturated, now)
        own.limit = own.ceiling = _OPEN if self._courtesy is None else self._courtesy.limit
