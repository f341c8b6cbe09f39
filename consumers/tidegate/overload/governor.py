"""The control loop: each tick it adjusts the limits, reads the signals and moves the levels.

It needs no broker, so dependencies, features and admission work in any asyncio program.
"""

import asyncio
import contextvars
import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import NamedTuple

from tidegate.clock import running_clock
from tidegate.dependencies.bulkhead import Bulkhead
from tidegate.dependencies.calls import TICK, Calls
from tidegate.errors import describe
from tidegate.overload.classifier import Classifier
from tidegate.overload.levels import PRIORITIES, Level
from tidegate.overload.policy import Action, policy_table
from tidegate.overload.process import ProcessSignals
from tidegate.overload.signals import DependencySignals
from tidegate.overload.thresholds import Thresholds
from tidegate.reasons import Reason
from tidegate.settings import DependencySettings, Settings, sections_for

log = logging.getLogger("tidegate")

PROCESS = "process"
_IDLE_TICKS = 10
_NO_CALLS = Calls()
_BLOCKED_LOOP = 1.0
# A read on a dead connection may never return, and the next one would get a new connection.
_LONGEST_READ = 30.0
# A lifespan may be waiting for the very signal that fails, so the failure cannot stay hidden for ever.
_LONGEST_QUIET = 30.0


class UserSignal(NamedTuple):
    read: Callable[[], float | Awaitable[float | None] | None]
    thresholds: Thresholds
    subject: str
    every: float


class Governor:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.loop = asyncio.get_running_loop()
        self.clock = running_clock()
        self.policy = policy_table(settings.policy)
        self.classifier = Classifier(settings.signals)
        self.bulkheads: dict[str, Bulkhead] = {}
        self.forced = Level.NORMAL
        """An operator's override. It can raise a level, and never lowers one."""
        self.heard: Mapping[str, Level] = {}
        """The levels that other workers report for dependencies."""
        self.holds_messages = False
        """Whether any are running or ready to: the memory that a pause in reading can still free."""
        self.added: list[Callable[[Bulkhead], None]] = []
        self.before_tick: list[Callable[[float], None]] = []
        self.after_tick: list[Callable[[float], None]] = []
        self.ticked_at = self.clock.now()
        self.stalled = 0.0
        """Seconds for which the loop had stood still by the latest tick, in all."""
        self._quiet_until = -math.inf
        self._signals: dict[str, DependencySignals] = {}
        self._process = (
            None if self.clock.virtual else ProcessSignals(memory_steps=self.classifier.steps("memory"))
        )
        self._open_breakers: set[str] = set()
        self._memory_alert = False
        self._readers: list[asyncio.Task[None]] = []
        self._ticks = 0
        # A fresh context, or the timer would keep that of whichever request first used a dependency.
        self._timer = self.loop.call_later(TICK, self._tick, context=contextvars.Context())

    def add(
        self, name: str, settings: DependencySettings, *, measured: bool = True, family: str | None = None
    ) -> Bulkhead:
        settings = settings.overlaid(*sections_for(name, self.settings.dependencies))
        self.bulkheads[name] = Bulkhead(name, settings, self.clock)
        self.bulkheads[name].family = family or name
        if measured:
            self._signals[name] = DependencySignals()
        for listener in self.added:
            listener(self.bulkheads[name])
        return self.bulkheads[name]

    def watch(self, name: str, signal: UserSignal) -> None:
        self.classifier.define(name, signal.thresholds)
        self._readers.append(
            self.loop.create_task(self._read(name, signal), context=contextvars.Context(), eager_start=False)
        )

    def excuse_signals(self, excused: bool) -> None:
        """While lifespans open or close, a user's signal may lack its resource: that is not logged."""
        self._quiet_until = self.clock.now() + _LONGEST_QUIET if excused else -math.inf

    def level(self, subjects: Iterable[str]) -> Level:
        """The highest of the process's level, the subjects' and the operator's."""
        level = max(self.forced, self.classifier.level(PROCESS))
        for subject in subjects:
            level = max(level, self.classifier.level(subject), self.heard.get(subject, level))
        return level

    def action(self, level: Level, rank: int, bulkheads: Iterable[Bulkhead]) -> Action:
        """What work of that priority, on those dependencies, does at that level."""
        action: Action = getattr(self.policy[level], PRIORITIES[rank])
        if action != "pause" or any(one.wanted_above(rank, self.clock.now()) for one in bulkheads):
            return action
        # With nobody to make room for, a pause would only hide whether the dependency has recovered.
        return "pause" if getattr(self.policy[self.level(())], PRIORITIES[rank]) == "pause" else "reduced"

    def cause(self, subjects: Iterable[str]) -> str:
        """Why `level` is what it is, as `subject: signal`. Empty at NORMAL."""
        subjects = [PROCESS, *subjects]
        if level := self.level(subjects):
            for subject in subjects:
                if self.classifier.level(subject) == level:
                    return f"{subject}: {self.classifier.cause(subject)}"
                if self.heard.get(subject) == level:
                    return f"{subject}: other workers"
        return Reason.OPERATOR if level else ""

    def stalled_by(self, now: float) -> float:
        """`stalled`, with a standstill that has only just ended. A shorter lag than a tick is none."""
        lag = now - self.ticked_at - TICK
        return self.stalled + lag if lag > TICK else self.stalled

    def close(self) -> None:
        self._timer.cancel()
        for reader in self._readers:
            reader.cancel()

    def _tick(self) -> None:
        self._timer = self.loop.call_later(TICK, self._tick)
        now = self.clock.now()
        self.stalled = self.stalled_by(now)
        lag, self.ticked_at = max(0.0, now - self.ticked_at - TICK), now
        self._ticks += 1
        for step in self.before_tick:
            step(now)
        for bulkhead in self.bulkheads.values():
            busy = bulkhead.in_flight or bulkhead.waiting or bulkhead.guarded or bulkhead.calls != _NO_CALLS
            if busy or not self._ticks % _IDLE_TICKS:
                self._measure(bulkhead, now)
        self._measure_process(now, lag)
        for change in self.classifier.update(now):
            severity = logging.WARNING if change.after > change.before else logging.INFO
            log.log(severity, "Level of %r went from %s to %s: %s is %.3g", *change)
        for step in self.after_tick:
            step(now)

    def _measure(self, bulkhead: Bulkhead, now: float) -> None:
        name, calls = bulkhead.name, bulkhead.tick(now)
        if name in self._signals:
            self.classifier.read(name, self._signals[name].measure(calls, now), now)
        if bulkhead.breaker.is_open != (name in self._open_breakers):
            self._open_breakers ^= {name}
            if bulkhead.breaker.is_open:
                log.warning("Breaker of %r opened: many different calls failed, and few succeeded", name)
            else:
                log.info("Breaker of %r closed", name)

    def _measure_process(self, now: float, lag: float) -> None:
        if self._process is None:
            return
        if lag > _BLOCKED_LOOP:
            cause = "the process was frozen, or ran blocking code, which belongs in a plain `def`"
            log.warning("The event loop stood still for %.1f s: %s", lag, cause)
        self.classifier.read(PROCESS, self._process.measure(now, lag, self.holds_messages), now)
        if self._process.memory_alert and not self._memory_alert:
            log.error("Memory is near its limit, and pausing would free none of it. Carrying on")
        self._memory_alert = self._process.memory_alert

    async def _read(self, name: str, signal: UserSignal) -> None:
        logged, task = False, asyncio.current_task()
        assert task is not None
        while True:
            began_quiet = self.clock.now() < self._quiet_until
            try:
                value = signal.read()
                if inspect.isawaitable(value):
                    value = await asyncio.wait_for(value, _LONGEST_READ)
                if value is not None:
                    self.classifier.read(signal.subject, {name: float(value)}, self.clock.now())
                logged = False
            except (Exception, asyncio.CancelledError) as error:
                if task.cancelling():
                    raise asyncio.CancelledError from None
                if not (logged or began_quiet or self.clock.now() < self._quiet_until):
                    log.error("Signal %r cannot be read: %s", name, describe(error))
                    logged = True
            await asyncio.sleep(signal.every)
