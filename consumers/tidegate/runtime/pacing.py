"""Each tick, for one source: size the read-ahead, and make room when the buffer is stuck."""

from typing import TYPE_CHECKING

from tidegate.dependencies.calls import TICK
from tidegate.reasons import Reason
from tidegate.scheduling.aside import Relief
from tidegate.scheduling.lanes import TENANT, Lanes, lane_name
from tidegate.scheduling.route import Route

if TYPE_CHECKING:
    from tidegate.runtime.intake import Intake

# Above this many messages a second, setting them aside would cost about as much as handling them.
_READ_SPEED = 5000
_STUCK_TICKS = 3
# With no tenant standing out, look this far for one that does.
_SEARCH = 1024
_STALLED_LANE = 1.0


class Pacing:
    def __init__(self, intake: "Intake") -> None:
        self.wants_sample = True
        self._intake = intake
        self._ticked_at = self._returned_at = intake.clock.now()
        self._left = self._handled = self._diverted = self._stuck = 0

    def tick(self, now: float) -> None:
        intake = self._intake
        elapsed, self._ticked_at = max(now - self._ticked_at, TICK), now
        handled = sum(route.handled for route in intake.routes)
        left = handled + intake.tally.counts.total()
        rate = (left - self._left) / elapsed
        intake.settlement.tick(now, handled - self._handled)
        self._left, self._handled, self.wants_sample = left, handled, True
        intake.tally.report(now)
        for screen in intake.screens:
            screen.tick()

        lanes = intake.lanes
        diverted = lanes.diverted if lanes else 0
        intake.window.measure(rate, max(0, diverted - self._diverted) / elapsed)
        self._diverted = diverted
        if lanes is not None and not lanes.holding.ending:
            if not all(route.paused for route in intake.routes):
                self._make_room(
                    lanes, now, slow=rate < _READ_SPEED and not all(map(_at_read_speed, intake.routes))
                )
                if lanes.in_use:
                    budget = min(2 * intake.window.size, intake.window.cap // 2)
                    lanes.tick(now, budget, intake.byte_cap // 2, self._held_back())
            if now - self._returned_at >= 1:
                self._returned_at = now
                count = min(screen.returns(intake.window.rate) for screen in intake.screens)
                lanes.holding.assignment.return_costly(count)
        self.resize(now)

    def resize(self, now: float) -> None:
        intake, window = self._intake, self._intake.window
        before = window.requested
        if routes := [route for route in intake.routes if not route.paused]:
            share = max(route.policy.read_ahead for route in routes)
            # Due retries come on top, or their budget would have no fresh work to make way for.
            least = sum(2 * (route.settings.batch_size or 0) + len(route.retries) for route in routes)
            strides = [b.breaker.stride for route in routes for b in route.bulkheads if b.breaker.is_open]
            running = sum(route.running for route in routes)
            recalled = intake.lanes.reserved if intake.lanes else 0
            quickest = min(route.mean_time for route in routes)
            window.fit(now, running, share, least + max(strides, default=0), recalled, quickest)
        else:
            window.shut()
        if intake.subscription is not None:
            if window.requested != before:
                intake.subscription.resize(window.requested)
            if intake.holding and intake.holding.countdown > 0 and intake.room() and intake.room_bytes():
                intake.refill()

    def _held_back(self) -> dict[bytes, int]:
        most = self._intake.window.cap
        return {
            lane_name(TENANT, name): min(most, route.blame.ailing[name].stride)
            if name in route.blame.open
            else 0
            for route in self._intake.routes
            for name in route.queue.gated
        }

    def _make_room(self, lanes: Lanes, now: float, *, slow: bool) -> None:
        intake, window, holding = self._intake, self._intake.window, lanes.holding
        running = sum(route.running for route in intake.routes)
        out_of_bytes = holding.bytes > 0.8 * intake.byte_cap
        running_here = running * intake.from_source / max(1, len(holding.held))
        full = out_of_bytes or intake.from_source - running_here > 0.4 * max(1, window.size - running)
        ready = any((route.queue.ring or route.retries) and not route.paused for route in intake.routes)
        in_outage = any(route.breaker_open for route in intake.routes)
        self._stuck = self._stuck + 1 if full and slow and not in_outage else 0
        gated = any(route.queue.gated for route in intake.routes)
        if gated and full and not ready:
            self._stuck = _STUCK_TICKS
        if not ready and (full or (lanes.pressed() and not gated)) and not intake.undecoded:
            window.widen(window.cap)
        elif ready or not holding.held:
            window.narrow()
        if not full:
            intake.trouble(Reason.LANES_FULL, None)
        if any(lane is not None for _, lane in intake.undecoded):
            return

        relief = Relief(lanes)
        if self._stuck >= _STUCK_TICKS:
            self._stuck = 0
            if intake.routes[0].handler.tenant is not None:
                relief.of_tenants()
                if not relief.moved:
                    window.widen(_SEARCH * max(route.policy.read_ahead for route in intake.routes))
            if not ready and (out_of_bytes or window.size >= window.cap):
                relief.of_keys(holding.held)
        for lane in list(lanes.tenants.values()):
            if lane.held and now - lane.moved_at > _STALLED_LANE and holding.assignment.lanes.get(lane.name):
                lane.moved_at = now
                relief.of_keys([job for job in holding.held if job.lane is lane])
        if relief.moved:
            intake.forget_released()
        if relief.refused:
            intake.trouble(
                Reason.LANES_FULL, "no lane is free, so some messages wait behind others' backlogs"
            )


def _at_read_speed(route: Route) -> bool:
    """Whether only the processor holds it back. On a busy machine that may be at any rate."""
    unhindered = route.queue.ring and not route.running and not any(one.guarded for one in route.bulkheads)
    return bool(unhindered) and 0 < route.mean_time < 1 / _READ_SPEED
