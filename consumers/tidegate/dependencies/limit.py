"""Finds how many calls a dependency can bear at once.

The limit holds latency a little over its baseline: a short queue proves that the dependency is never idle.
A backlogged consumer sees no unloaded latency unless it goes looking, so the baseline comes from probes.
The search is one generator, which each tick advances.
"""

import logging
import math

from tidegate.dependencies.aim import TARGET, Aim
from tidegate.dependencies.baseline import DOUBLE, NEAR, Baseline
from tidegate.dependencies.calls import Calls
from tidegate.dependencies.drain import Drain
from tidegate.dependencies.gauge import Gauge, Ticks
from tidegate.dependencies.jam import Jam
from tidegate.dependencies.knee import Knee
from tidegate.dependencies.probe import probe
from tidegate.dependencies.replicas import Replicas
from tidegate.dependencies.trial import Trial
from tidegate.dependencies.window import BRIEF, LONG, SLACK, Window

log = logging.getLogger("tidegate")

INITIAL = 10
"""Gentle on a pool of two, and six doublings from a pool of 500."""
_INITIAL_SHARE = 4
"""For a replica that hears of others first. Together they would start deep in the dependency's queue."""
_PROBE_DEPTH = 0.77
"""A probe runs at this share of the estimated capacity: under it even if the estimate is a quarter high."""
_DEEPEST_CUT = 4
"""A probe begins at most this far under its usual depth, if calls are lost."""
_GENTLE_CUT = 1.3
"""The same for others. Halving on from there costs no goodput if the queue is ours, and least if not."""
_SLID = 0.65
"""A limit under this share of its peak has given up its whole queue (1/1.4): the baseline is in doubt."""
_GROWN = 1.5
"""Growth since the baseline was measured that puts it in doubt: quicker calls look like more capacity."""
_PROBE_EVERY = 10.0
"""Seconds. A dependency that gets faster behind a queue may show nothing until it is probed."""
_PROBE_REST = 15
"""Times the length of a probe's step until the next, so that they cost about 2% of goodput."""
_HOLD = 2.0
"""Seconds without growth after lost calls, and while other replicas come back from a probe."""
_CREEP = 0.03
"""The first step up after lost calls. Steps double, so five windows restore full speed."""
_REVISE_EVERY = 1.0
"""Seconds between fits of the curve, which so take about 0.2% of a core."""
_PULL = 0.1
"""Share of the way to the replicas' mean limit, each heartbeat. Latency alone would let shares drift."""


class AdaptiveLimit:
    def __init__(self, maximum: int) -> None:
        self.limit = min(INITIAL, maximum)
        self.baseline: float | None = None
        """Typical latency with no queue, in seconds."""
        self.latency: float | None = None
        """Recent mean latency, in seconds."""
        self._maximum = maximum
        self._gauge = Gauge(self.limit)
        self._replicas = Replicas()
        self._wanted = self._peak = self._usual = float(self.limit)
        self._base: Baseline | None = None
        """For the jam's watch, which rests while there is none: at the start, and after each jam."""
        self._aim = Aim(self._gauge.curve)
        self._jam: Jam | None = None
        self._vouched = math.inf
        """The limit that fitted when the baseline was last measured."""
        self._grew_from = 0.0
        self._fell_from = 0.0
        """The limit that held a knee until calls were lost. Short of it, growth is as for any dependency."""
        self._false_alarm = False
        self._stride = DOUBLE
        self._hold_until = self._probe_at = self._trial_at = self._revise_at = self._saturated_at = -math.inf
        self._search = self._start()
        next(self._search)

    def update(self, calls: Calls, now: float) -> None:
        if calls.saturated:
            self._saturated_at = now
        self._gauge.feed(calls, now)
        self._watch_for_jam(calls)
        try:
            next(self._search)
        except Exception:
            log.exception("The search for a concurrency limit failed, and begins again")
            self._search, self._base = self._start(), None
        self.limit, self.latency = self._gauge.limit, self._gauge.latency

    def share(self) -> dict[str, float]:
        """What other replicas need to know. One that leaves its limit unused takes no part."""
        if not self._busy:
            return {}
        return self._replicas.share() | ({} if self._wanted >= self._maximum else {"limit": self._wanted})

    @property
    def news(self) -> object:
        """Changes when other replicas should hear from it at once: at its first work, and in rounds.

        Bursts of work make it busy and idle by turns, which can wait for a regular beat.
        """
        return self._saturated_at > -math.inf, self._replicas.steps

    def hear(self, peers: list[dict[str, float]]) -> None:
        self._replicas.hear(peers)
        if self._replicas:
            self._aim.reset()  # One replica's limit moves latency too little to draw a curve.
            if self.baseline is None and not self._replicas.joined:
                self._move_to(min(self._wanted, _INITIAL_SHARE))
                self._gauge.set(round(self._wanted))

    def converge(self) -> None:
        """Once for each regular heartbeat."""
        self._usual += (self._wanted - self._usual) / 3
        if self._busy and (mean := self._replicas.mean_limit):
            pull = min(max(mean / self._wanted, 0.5), 2) ** _PULL
            self._wanted = self._bounded(self._wanted * pull)

    @property
    def _busy(self) -> bool:
        return self._gauge.now - self._saturated_at < _HOLD + self._gauge.span

    @property
    def _called(self) -> bool:
        return self._replicas.calling and self._busy

    @property
    def _margin(self) -> float:
        """Extra evidence needed to probe early: after a false alarm, or if one would cost every replica."""
        return TARGET if self._replicas or self._false_alarm else 0

    def _watch_for_jam(self, calls: Calls) -> None:
        """A jam ends whatever the search was doing, unless that is to clear one."""
        base, usual = self._base, self._gauge.last
        if self._jam is None or self._jam.is_over(usual):
            self._jam = (
                Jam(usual, self._gauge.now) if usual and usual.flowing and base and base.proven else None
            )
        if base and self._jam:
            self._jam.add(calls)
            if self._jam.is_certain(calls):
                self._search, self._jam, self._base = self._clear(base, self._jam), None, None

    def _start(self) -> Ticks[None]:
        yield from self._run(*(yield from self._meet()))

    def _meet(self) -> Ticks[tuple[Baseline, Window]]:
        """Takes the next calls for the baseline, until a probe knows better."""
        self._gauge.set(round(self._wanted))
        while (window := (yield from self._gauge.watch(self._impressed))).hopeless:
            yield from self._halve(window)
        base = Baseline(window)
        yield from self._steer(base, window)
        return base, window

    def _impressed(self, window: Window) -> bool:
        return window.error < 0.15 or window.samples > (2 if self._called else 50) or window.hopeless

    def _clear(self, base: Baseline, jam: Jam) -> Ticks[None]:
        """By Little's law, the dependency serves its rate times its unloaded latency at once."""
        gauge, before = self._gauge, self._wanted
        self._grew_from = 0
        self._replicas.finish()
        if window := (yield from Drain(gauge, base, jam).run()):
            rate = jam.rate
            self._aim.begin_anew()
            self._stride = DOUBLE
            if window.samples and base.over(window) < DOUBLE:
                self._move_to(max(rate * base.seconds * math.exp(self._aim.target), gauge.limit))
            elif window.samples and (window.rate < rate / 2 or window.limit == 1) and not self._replicas:
                # It is half idle and no quicker: slower, then, and not smaller.
                self._move_to(min(rate * window.mean, before) * _PROBE_DEPTH)
                self._probe_at = gauge.now
                base, window = yield from self._meet()
            else:
                yield from self._probe(base, window, gauge.limit)
        yield from self._run(base, window or jam.usual)

    def _run(self, base: Baseline, window: Window) -> Ticks[None]:
        gauge = self._gauge
        while True:
            self.baseline, before = base.seconds, window
            if not base.lossy(window):
                # One replica's limit wanders with its few calls, and its highest says little.
                self._peak = max(self._peak, min(self._wanted, self._replicas.mean_limit or math.inf))
            gauge.set(round(self._wanted))
            window = yield from gauge.watch(lambda seen: self._decisive(base, seen))
            # After a stall the calls all end together. If most have not, they stand in a queue.
            stall = window.span < BRIEF and window.served > window.used / 2 and not self._grew_from
            # A dependency that thrashes may be past saving after a second look.
            if base.over(window) > DOUBLE and stall and not self._aim.knee:
                gauge.unsettle()
                window = yield from gauge.watch(lambda seen: self._decisive(base, seen))
            if unmoved := bool(self._grew_from and not self._replicas and base.confirm(before, window)):
                self._probe_at = max(self._probe_at, gauge.now + _PROBE_EVERY)
                self._vouched = self._wanted * math.exp(TARGET)
            self._base = base
            yield from self._steer(base, window, unmoved=unmoved)

    def _decisive(self, base: Baseline, window: Window) -> bool:
        if self._called or base.lossy(window) or window.hopeless:
            return True
        # For a moment a quota's saved-up burst hides a step too far, and the next would be twice as long.
        creeping = self._grew_from and self._stride < DOUBLE and window.seconds < BRIEF
        if creeping or (base.compare(window) < 0 and not window.ample):
            return False
        if self._aim.knee and not self._fell_from:
            return self._aim.knee.decisive(base, window)
        excess = (base.over(window) - self._aim.target) / window.error
        return abs(excess) > 2.5 or window.error < 0.05 or window.seconds > max(LONG, 3 * window.span)

    def _steer(self, base: Baseline, window: Window, *, unmoved: bool = False) -> Ticks[None]:
        """`unmoved` says that latency did not follow the last step up."""
        now, over, target = self._gauge.now, base.over(window), self._aim.target
        grew_from, self._grew_from = self._grew_from, 0
        # A first impression is of the calls that end first, so it errs low.
        doubt = target if unmoved else base.error if grew_from and not base.proven else 0
        may_grow = window.limit < self._maximum and now >= self._hold_until
        if self._aim.knee and (window.hopeless or base.lossy(window)):
            self._fell_from = self._fell_from or self._wanted
        if window.hopeless and not grew_from:
            yield from self._halve(window)
        elif base.lossy(window):
            yield from self._back_off(base, window, grew_from)
        elif self._called:
            # Latency has fallen since the first replica cut, and this limit may have grown into the gap.
            yield from self._probe(base, window, min(self._wanted, self._usual))
        elif base.compare(window) < 0:
            if over < -self._margin:
                self._probe_at, base.proven = now, False
            base.lower(window)
        elif not window.saturated:
            if over > DOUBLE and window.served < 1:
                base.learn(window)  # One call at a time stands in no queue of ours.
            elif over > DOUBLE:
                yield from self._probe(base, window, window.used * math.exp(target - over))
        elif self._aim.knee and self._wanted < self._fell_from and over < target / 2:
            if may_grow:
                self._grow(self._fell_from)
        elif self._aim.knee:
            yield from self._hold(base, window, self._aim.knee, may_grow=may_grow)
        elif may_grow and over < min(target / 2 + doubt, target):
            self._grow(self._maximum)
        else:
            yield from self._keep(base, window, grew_from)

    def _grow(self, most: float) -> None:
        self._grew_from, self._wanted = self._wanted, min(self._wanted * math.exp(self._stride), most)
        self._stride = min(2 * self._stride, DOUBLE)

    def _keep(self, base: Baseline, window: Window, grew_from: float) -> Ticks[None]:
        """Near capacity: corrects the limit by half its error, or runs the experiment that is due."""
        now, aim = self._gauge.now, self._aim
        room = aim.target - base.over(window)
        self._stride = min(self._stride, aim.target / 2)
        if now >= self._revise_at:
            self._revise(base, window)
        if aim.knee:
            return
        fitting = self._wanted * math.exp(min(room, self._stride if now >= self._hold_until else 0))
        if grew_from and room < 0:
            fitting = self._wanted = self._peak = max(fitting, grew_from)
        slid = fitting < _SLID * self._peak / math.exp(self._margin) and base.compare(window) > 0
        grown = self._wanted > _GROWN * self._vouched and abs(room) < NEAR and not self._replicas
        if slid or ((grown or now >= self._probe_at) and window.mean > SLACK):
            yield from self._probe(base, window, fitting)
        elif now >= self._trial_at and abs(room) < NEAR and not self._replicas:
            yield from self._try(base, window)
        else:
            self._wanted = self._bounded(math.sqrt(self._wanted * fitting))

    def _hold(self, base: Baseline, window: Window, knee: Knee, *, may_grow: bool) -> Ticks[None]:
        self._fell_from = 0
        self._wanted = self._bounded(self._wanted * math.exp(knee.step(base, window, may_grow=may_grow)))
        if knee.lost or self._gauge.now >= self._probe_at:
            yield from self._probe(base, window, self._wanted)
        elif knee.stale:
            self._aim.doubt()

    def _try(self, base: Baseline, window: Window) -> Ticks[None]:
        trial = Trial(self._gauge, base, window, self._maximum)
        if (yield from trial.finds_room()):
            self._aim.reset()
            self._stride = TARGET
            self._move_to(self._gauge.limit)
        else:
            self._revise(base, window)
        self._trial_at = self._gauge.now + trial.rest

    def _revise(self, base: Baseline, window: Window) -> None:
        if base.proven and not self._replicas and (knee := self._aim.revise(base, window)):
            self._move_to(knee)
        self._revise_at = self._gauge.now + _REVISE_EVERY

    def _halve(self, window: Window) -> Ticks[None]:
        self._wanted = self._peak = self._bounded(window.limit / 2)
        self._stride = TARGET
        self._gauge.set(round(self._wanted))
        # Refusals come back at once, and would take the limit to 1 before a quota's next second.
        yield from self._gauge.wait(BRIEF)

    def _back_off(self, base: Baseline, window: Window, grew_from: float) -> Ticks[None]:
        """Falls back to as many calls as the dependency did serve at once."""
        served = window.rate * max(window.mean, base.seconds)  # A short window favours quick calls.
        fitting = min(max(served, window.used / 2, grew_from), window.used * (1 - _CREEP))
        fitting = min(fitting, window.used * math.exp(self._aim.target - base.over(window)))
        if grew_from:
            self._peak = min(fitting, served)
        if window.used < _SLID * self._peak or window.limit == 1:
            yield from self._probe(base, window, fitting)
        else:
            self._wanted = self._bounded(math.floor(fitting))
            self._gauge.unsettle()  # Even a small cut must not be judged by the losses that caused it.
        if base.lossy(window):
            self._hold_until, self._stride = self._gauge.now + max(_HOLD, 5 * window.span), _CREEP

    def _probe(self, base: Baseline, loaded: Window, fitting: float) -> Ticks[None]:
        """Finds the baseline. `fitting` is the right limit if the old baseline still holds."""
        gauge, began = self._gauge, self._gauge.now
        deepest = _DEEPEST_CUT if loaded.lost else _GENTLE_CUT
        low = (
            min(max(fitting, loaded.used / deepest), loaded.used) * _PROBE_DEPTH / math.exp(self._aim.target)
        )
        surprise, shift = False, 0.0
        if windows := (yield from probe(gauge, base, self._replicas, loaded, low)):
            unloaded = windows.pop()
            surprise = base.compare(unloaded) != 0
            shift = abs(base.over(unloaded))
            self._aim.review(base, unloaded)
            base.probed(windows[-1] if len(windows) > 1 else None, unloaded)
            if surprise:
                self._trial_at = gauge.now
                self._aim.begin_anew()
                gauge.curve.add(unloaded)
            # The lowest limit that still had a queue says most about the capacity.
            queued = next((one for one in reversed(windows) if base.over(one) > TARGET), loaded)
            if surprise or queued is not loaded:
                fitting = queued.used * math.exp(min(self._aim.target - base.over(queued), 0))
            elif loaded.lost and not base.lossy(loaded) and base.over(loaded) < self._aim.target:
                fitting = max(fitting, self._peak)  # Calls fail at any load, so the cuts were for nothing.
            fitting = max(fitting, unloaded.limit)
        elif loaded.lost:
            fitting = gauge.limit
        self._move_to(fitting)
        self._vouched = self._wanted
        if self._replicas:
            self._hold_until = gauge.now + _HOLD
        self._false_alarm = not surprise and (self._false_alarm or began < self._probe_at)
        rest = max(_PROBE_EVERY, _PROBE_REST * (gauge.now - began))
        unsure = shift > self._margin if self._replicas else surprise or base.error > NEAR
        self._probe_at = gauge.now + (rest / 3 if unsure else max(_PROBE_EVERY, rest / max(len(windows), 1)))
        if self._aim.knee:
            self._aim.knee.resume(moved=len(windows) > 1)
            yield from gauge.ease(self._wanted, base.seconds)

    def _move_to(self, limit: float) -> None:
        self._wanted = self._peak = self._usual = self._bounded(limit)

    def _bounded(self, limit: float) -> float:
        return min(max(limit, 1), self._maximum)
