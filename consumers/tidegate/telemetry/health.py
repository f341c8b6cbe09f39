"""Liveness and readiness. They follow progress and connections, never the overload level.

Both only read, so they may be asked from any thread, and while the event loop is blocked.
"""

from weakref import WeakKeyDictionary

from tidegate.reasons import Reason
from tidegate.runtime.engine import Engine
from tidegate.scheduling.route import Route

# A Kafka session has ended by then, so the worker's partitions are someone else's.
_UNREADY_AFTER = 10.0
# Long enough that only a hang lasts it: no pause for garbage collection or a busy node does.
_DEAD_AFTER = 60.0

_PROGRESS: WeakKeyDictionary[Route, tuple[int, float]] = WeakKeyDictionary()


def why_not_alive(engine: Engine | None) -> str | None:
    """What only a restart would mend, or `None`. A restart mends neither a broker nor a dependency."""
    if engine is None:
        return None
    if engine.workers.torn_down:
        return "something has cancelled the worker's own tasks"
    if (still := stood_still(engine)) > _DEAD_AFTER:
        return f"the event loop has stood still for {still:.0f} s"
    stuck = [route for route in list(engine.routes) if _is_stuck(engine, route)]
    return f"the calls of {stuck[0].handler.name!r} never return" if stuck else None


def why_not_ready(engine: Engine | None) -> str | None:
    """Why the worker could not take work now, or `None`. A standby could, and so could a paused worker."""
    if engine is None:
        return "not running"
    if engine.stopping:
        return "stopping"
    if (still := stood_still(engine)) > _UNREADY_AFTER:
        return f"the event loop has stood still for {still:.0f} s"
    intakes = list(engine.intakes.values())
    if not engine.broker.connected or any(Reason.DISCONNECTED in intake.tally.troubles for intake in intakes):
        return "disconnected from the broker"
    # Sources that match a pattern come and go.
    named = {name for handler in engine.handlers for name in handler.names}
    if (named and not intakes) or any(one.subscription is None and one.name in named for one in intakes):
        return "starting"
    return why_not_alive(engine)


def stood_still(engine: Engine) -> float:
    """Seconds since the control loop last ran. It is due ten times a second."""
    return max(0.0, engine.clock.now() - engine.governor.ticked_at)


def _is_stuck(engine: Engine, route: Route) -> bool:
    """Threads cannot be cancelled: whether calls have run far past their timeout while none has ended."""
    now, ended = engine.clock.now(), route.handled + route.unfinished
    if not (route.running and engine.broker.connected):
        _PROGRESS.pop(route, None)
        return False
    before, since = _PROGRESS.get(route, (ended, now))
    since = since if before == ended else now
    _PROGRESS[route] = ended, since
    return now - since > route.settings.timeout + _DEAD_AFTER
