"""One worker process's moving parts, put together."""

import asyncio
import logging
from collections.abc import Sequence

from tidegate.broker import Broker, Replay, Source
from tidegate.dependencies.bulkhead import Bulkhead
from tidegate.errors import BrokerError, ConfigError
from tidegate.handler import Handler
from tidegate.overload.governor import Governor
from tidegate.router import check_sharing
from tidegate.runtime.calling import Middleware, binder, caller, stamping
from tidegate.runtime.intake import Intake
from tidegate.runtime.settlement import Observer
from tidegate.runtime.steering import Levels, Steering
from tidegate.runtime.workers import Workers
from tidegate.scheduling.batches import BatchRoute
from tidegate.scheduling.caps import TenantRules
from tidegate.scheduling.route import Route
from tidegate.scheduling.stuck import OLD
from tidegate.settings import DependencySettings, SourceSettings, sections_for

log = logging.getLogger("tidegate")

# All the sources together may hold this many times `buffer_messages`.
_SOURCES_AT_FULL_BUFFER = 5
_DISCOVER_EVERY = 5.0
_IDLE_TICKS = 10
_TRIM_TICKS = 100


class Engine:
    def __init__(
        self,
        broker: Broker,
        governor: Governor,
        handlers: Sequence[Handler],
        middleware: Sequence[Middleware],
    ) -> None:
        self.broker = broker
        self.governor = governor
        self.settings = governor.settings
        self.clock = governor.clock
        self.handlers = list(handlers)
        self.intakes: dict[str, Intake] = {}
        self.routes: list[Route] = []
        self.subjects: dict[Route, list[str]] = {}
        self.workers = Workers(self.clock, self._collect)
        self.steering = Steering(governor, self.workers.scheduler)
        """Whose levels each route takes on."""
        self.stopping = False
        self.middleware = list(middleware)
        self.observer: Observer | None = None
        """Told of each message that is deferred, parked or dropped. Set it before `start`."""
        self._rules = TenantRules(self.settings.tenants)
        self._own: dict[tuple[Handler, int | None], Bulkhead] = {}
        self._discovery: asyncio.Task[None] | None = None
        self._discovering = asyncio.Lock()
        self._refused: set[str] = set()
        self._ticks = 0
        self._offered: dict[Intake, int] = {}
        governor.before_tick.append(self._observe)
        governor.after_tick.append(self._steer)

    async def start(self) -> None:
        """Read every source that the handlers name, and keep looking for those that match their patterns."""
        names = [name for handler in self.handlers for name in handler.names]
        patterns = any(handler.patterns for handler in self.handlers)
        if patterns:
            names += self._matching(await self.broker.sources())
        await self._subscribe_all([self.prepare(name) for name in dict.fromkeys(names)])
        if patterns:
            self._discovery = asyncio.create_task(self._keep_discovering(), eager_start=False)

    async def discover(self) -> None:
        """Start reading any new source that matches a pattern."""
        if self._discovery is None:
            return
        async with self._discovering:
            for name in self._matching(await self.broker.sources()):
                try:
                    intake = self.intakes.get(name) or self.prepare(name)
                except ConfigError as error:
                    self._refused.add(name)
                    log.error("Not reading %r: %s", name, error)
                    continue
                if intake.subscription is None:
                    await self.subscribe(intake)
                    log.info("Reading %r, which matches a pattern", name)

    def prepare(self, name: str, *, is_replay: bool = False) -> Intake:
        """Build a source's routes, without reading it yet."""
        handlers = [handler for handler in self.handlers if handler.reads(name)]
        check_sharing(name, handlers)
        routes = [self._route(name, handler, is_replay) for handler in handlers]
        intake = self.intakes[name] = Intake(name, routes, self.workers, self.clock, keyed=self.broker.keyed)
        intake.settlement.observer = self.observer
        self.workers.stamps = any(":" not in name for name in self.governor.bulkheads)
        for route in routes:
            batched = isinstance(route, BatchRoute)
            route.call = caller(
                route.handler, self.middleware, self.workers.threads, intake.settlement, batched=batched
            )
            bind = binder(route.handler, self.middleware, batched=batched)
            route.bind = stamping(bind) if bind and self.workers.stamps else bind
            self.workers.add(route, intake.settlement)
            self.subjects[route] = self.steering.add(route)
        self.routes += routes
        self._split_buffer()
        return intake

    async def subscribe(self, intake: Intake, replay: Replay | None = None) -> None:
        source = Source(intake.name, intake.labels.ordered, self.settings.create_sources, replay)
        intake.subscription = await self.broker.subscribe(source, intake)
        intake.window.shut()
        now = self.clock.now()
        for route in intake.routes:
            self.steering.steer(route, now, {})
        intake.pacing.resize(now)

    async def stop(self, grace: float) -> None:
        """Start nothing more, let running handlers finish within `grace`, settle, and give the rest back."""
        self.stopping = True
        if self._discovery is not None:
            self._discovery.cancel()
        try:
            closing = [intake.close(grace) for intake in self.intakes.values()]
            for result in await asyncio.gather(*closing, return_exceptions=True):
                if isinstance(result, BrokerError):
                    log.warning("Some finished messages will be delivered again: %s", result)
                elif result is not None:
                    raise result
        finally:
            await self.workers.close()
            self._collect()
            self.governor.before_tick.remove(self._observe)
            self.governor.after_tick.remove(self._steer)

    async def _subscribe_all(self, intakes: Sequence[Intake]) -> None:
        # Every one runs to its end, so that `stop` finds each subscription that was made.
        for result in await asyncio.gather(*map(self.subscribe, intakes), return_exceptions=True):
            if result is not None:
                raise result

    def _matching(self, names: Sequence[str]) -> list[str]:
        wanted = (name for name in names if name not in self._refused)
        return [name for name in wanted if any(handler.reads(name) for handler in self.handlers)]

    async def _keep_discovering(self) -> None:
        while True:
            await asyncio.sleep(_DISCOVER_EVERY)
            try:
                await self.discover()
            except BrokerError as error:
                log.warning("Cannot look for new sources: %s", error)

    def _route(self, source: str, handler: Handler, is_replay: bool) -> Route:
        settings = handler.settings.overlaid(*sections_for(source, self.settings.sources))
        if (settings.batch_size is None) != (handler.settings.batch_size is None):
            raise ConfigError(f"sources.{source!r} sets batch_size, but {handler.name!r} takes one message")
        if is_replay and settings.priority != "optional":
            settings = settings.overlaid(SourceSettings(priority="background"))
        uses = [self.governor.bulkheads[one if isinstance(one, str) else one.name] for one in handler.uses]
        kind = Route if settings.batch_size is None else BatchRoute
        own = self._own_bulkhead(handler, settings.max_concurrency, measured=not uses)
        scheduler = self.workers.scheduler
        return kind(
            source, handler, settings, own, uses, scheduler, self._rules, self.clock, is_replay=is_replay
        )

    def _own_bulkhead(self, handler: Handler, limit: int | None, *, measured: bool) -> Bulkhead:
        """A handler's private dependency. Its sources share it, unless one is given its own limit."""
        if (handler, limit) not in self._own:
            name = family = handler.private_dependency
            most = limit or handler.default_limit
            settings = DependencySettings(max_concurrency=most, adaptive=measured)
            if family in self.governor.bulkheads:
                name += f":{len(self._own) + 1}"
                sections = sections_for(family, self.settings.dependencies)
                settings = settings.overlaid(*sections)
                if limit != handler.settings.max_concurrency:
                    settings = settings.overlaid(DependencySettings(max_concurrency=most))
            self._own[handler, limit] = self.governor.add(name, settings, measured=measured, family=family)
        return self._own[handler, limit]

    def _split_buffer(self) -> None:
        count, most = len(self.intakes), self.settings.buffer_messages
        for intake in self.intakes.values():
            batch = max(route.settings.batch_size or 1 for route in intake.routes)
            intake.window.cap = max(batch, min(most, most * _SOURCES_AT_FULL_BUFFER // count))
            intake.byte_cap = max(1, self.settings.buffer_bytes // count)

    def _collect(self) -> None:
        for route in self.routes:
            route.collect()

    def _observe(self, now: float) -> None:
        self._collect()
        for route in self.routes:
            route.running = 0
        for job in self.workers.jobs():
            job.route.running += len(job.members)
        old = self.workers.begun_before(now - OLD)
        for route in self.routes:
            if route in old or route.blame.stuck.silent_since:
                route.watch(old[route], now)
        self.steering.observe(self.routes, now)
        self.governor.holds_messages = any(
            route.running or (not route.paused and (route.queue.ring or route.retries))
            for route in self.routes
        )

    def _steer(self, now: float) -> None:
        self._ticks += 1
        everything = not self._ticks % _IDLE_TICKS or self.governor.level(self.governor.bulkheads)
        levels: Levels = {}
        for intake in self.intakes.values():
            holding = intake.holding
            busy = holding is not None and (holding.held or holding.assignment.lanes or holding.countdown > 0)
            if everything or busy or intake.offered != self._offered.get(intake):
                self._offered[intake] = intake.offered
                self.steer(intake, now, levels)
        if not self._ticks % _IDLE_TICKS:
            self._rules.forget_idle(now)
        if not self._ticks % _TRIM_TICKS:
            self.workers.trim()
        if self.workers.scheduler.active:
            self.workers.wake()

    def steer(self, intake: Intake, now: float, levels: Levels | None = None) -> None:
        """Bring one source in line with the levels and orders of this moment."""
        for route in intake.routes:
            self.steering.steer(route, now, {} if levels is None else levels)
        # Pacing goes first: it must see tenants that are held back as not ready.
        intake.pacing.tick(now)
        for route in intake.routes:
            route.tick(now)
