"""What a worker tells the others about its dependencies, and what it makes of their beats."""

from collections.abc import Iterator
from typing import NamedTuple

from tidegate.dependencies.bulkhead import Bulkhead
from tidegate.dependencies.calls import TICK
from tidegate.operations.shares import Party
from tidegate.operations.wire import MOST_WORKERS, Beat, Claim, Use
from tidegate.overload.levels import PRIORITIES, Level
from tidegate.runtime.engine import Engine

BEAT_EVERY = 1.0
LEASE = 5 * BEAT_EVERY
"""Seconds from sending a beat for which it counts: four in a row may be lost or late."""
# The extra second covers clocks that run at different speeds.
_FORGET_AFTER = LEASE + 1
_BACKGROUND = PRIORITIES.index("background")
IDLE = Use()
LIVE_QUEUE = "queue:live:"
"""With a dependency's name, the subject whose level says how far behind the live workers are."""


class _Heard(NamedTuple):
    beat: Beat
    at: float


class Peers:
    def __init__(self, engine: Engine, *, is_replay: bool) -> None:
        self._engine = engine
        self._is_replay = is_replay
        self._heard: dict[str, _Heard] = {}
        self._behind_since: dict[str, float] = {}
        self._wanted: dict[str, dict[int, float]] = {}
        """When each priority last wanted each dependency in this process."""
        self._told: dict[tuple[str, int], float] = {}
        """The entries of `Bulkhead.wanted` that came from others."""

    def __iter__(self) -> Iterator[Beat]:
        return (heard.beat for heard in self._heard.values())

    def __len__(self) -> int:
        return len(self._heard)

    def hear(self, beat: Beat, now: float) -> None:
        known = self._heard.get(beat.worker)
        if beat.leaving:
            self._heard.pop(beat.worker, None)
        elif beat.serial > known.beat.serial if known else len(self._heard) < MOST_WORKERS:
            self._heard[beat.worker] = _Heard(beat, now)

    def keep_all(self, now: float) -> None:
        """Their silence is not their own."""
        self._heard = {name: _Heard(heard.beat, now) for name, heard in self._heard.items()}

    def forget_silent(self, now: float) -> None:
        self._heard = {name: heard for name, heard in self._heard.items() if now - heard.at < _FORGET_AFTER}

    def parties(self, dependency: str) -> list[Party]:
        uses = ((beat, beat.uses.get(dependency)) for beat in self)
        return [Party(use.claim, beat.replay is not None) for beat, use in uses if use and use.claim]

    def observe(self, now: float) -> None:
        """Note where live work waits for a dependency. Call it before the bulkheads' tick."""
        self._behind_since = {
            bulkhead.name: self._behind_since.get(bulkhead.name, now)
            for route in self._engine.routes
            if route.queue.ring and route.rank < _BACKGROUND and not route.paused
            for bulkhead in route.bulkheads
            if bulkhead.calls.saturated or now - bulkhead.rate_limited < 2 * TICK
        }

    def use(self, bulkhead: Bulkhead, claim: Claim | None, now: float) -> Use:
        """This worker's own. What it learned from others is left out."""
        wanted = self._own_wants(bulkhead)
        return Use(
            level=self._engine.governor.classifier.level(bulkhead.name),
            rank=min((rank for rank, at in wanted.items() if now - at < 2 * BEAT_EVERY), default=None),
            behind=round(now - self._behind_since.get(bulkhead.name, now), 1),
            limiter=bulkhead.adaptive.share() if bulkhead.adaptive else {},
            claim=claim,
        )

    def apply(self, now: float) -> None:
        """Live workers heed each other. A replay heeds everyone, and holds no live worker back."""
        governor = self._engine.governor
        levels: dict[str, Level] = {}
        behind: dict[str, float] = {}
        for beat, at in self._heard.values():
            if beat.replay is None or self._is_replay:
                for name in beat.uses.keys() & governor.bulkheads.keys():
                    use, bulkhead = beat.uses[name], governor.bulkheads[name]
                    levels[name] = max(use.level, levels.get(name, Level.NORMAL))
                    behind[name] = max(use.behind, behind.get(name, 0.0))
                    if use.rank is not None and at > bulkhead.wanted[use.rank]:
                        self._own_wants(bulkhead)
                        bulkhead.wanted[use.rank] = self._told[name, use.rank] = at
        for name in governor.bulkheads if self._is_replay else ():
            queue = LIVE_QUEUE + name
            governor.classifier.read(queue, {"queue_age": behind.get(name, 0.0)}, now)
            levels[name] = max(governor.classifier.level(queue), levels.get(name, Level.NORMAL))
        governor.heard = levels

    def compare_limits(self, *, regular: bool) -> None:
        """A replay's probes must not make live workers cut their limits."""
        alike = [beat.uses for beat in self if (beat.replay is not None) == self._is_replay]
        for name, bulkhead in self._engine.governor.bulkheads.items():
            if bulkhead.adaptive is not None:
                bulkhead.adaptive.hear([uses[name].limiter for uses in alike if uses.get(name, IDLE).limiter])
                if regular:
                    bulkhead.adaptive.converge()

    def _own_wants(self, bulkhead: Bulkhead) -> dict[int, float]:
        own = self._wanted.setdefault(bulkhead.name, {})
        for rank, at in enumerate(bulkhead.wanted):
            if at != self._told.get((bulkhead.name, rank)):
                own[rank] = at
        return own
