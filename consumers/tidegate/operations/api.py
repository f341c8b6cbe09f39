"""The operator's side of an app. It all goes through the broker, so the app need not be running here."""

import logging
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Literal, Unpack, cast

from tidegate.broker import Parked
from tidegate.clock import running_clock
from tidegate.errors import ConfigError
from tidegate.operations import checkup, explanation, naming, replay, replay_plan
from tidegate.operations.desk import Desk, Receipt, RollCall
from tidegate.operations.orders import Order, new_order, order_key
from tidegate.operations.parked import Chooser, Filters, GroupBy
from tidegate.operations.replay import ReplayReport
from tidegate.operations.replay_plan import ReplayPlan
from tidegate.operations.resolving import FixedRate, FullSpeed, OnResolved, Pace, WorkersPace, resolve
from tidegate.operations.times import MomentLike, OffsetsLike
from tidegate.operations.wire import Question
from tidegate.overload.levels import Level, LevelName, level_named
from tidegate.settings import Settings
from tidegate.units import DurationLike, per_second
lazy from tidegate.app import App

log = logging.getLogger("tidegate")


def _unwatched(_: object) -> None:
    pass


class Operations:
    @property
    def _app(self) -> App:
        return cast("App", self)

    # Standing orders. Each lasts for `duration`, or else until it is lifted.

    async def pause(
        self, source: str, *, tenant: str | None = None, duration: DurationLike | None = None
    ) -> Receipt:
        """Start no more of a source's messages, or of one tenant's, in any worker or replay of the group."""
        tenant = naming.tenant_of(naming.handler_of(self._app.handlers, source), tenant)
        return await self._change(new_order("pause", duration, subject=source, tenant=tenant))

    async def resume(self, source: str, *, tenant: str | None = None) -> Receipt:
        """Lift that pause. Those of a source and of its tenants are separate."""
        tenant = None if tenant is None else naming.name("tenant", tenant)
        key = order_key("pause", naming.name("source", source), tenant)
        async with self._desk() as desk:
            # An order outlives the handler that it was given for.
            if not any(order.key == key for order in desk.orders()):
                naming.handler_of(self._app.handlers, source)
            return await desk.change({key: None})

    async def limit(
        self,
        dependency: str,
        *,
        rate: str | float | None = None,
        concurrency: int | None = None,
        duration: DurationLike | None = None,
    ) -> Receipt:
        """Replace a dependency's rate, for the group, or its `max_concurrency`, for each worker."""
        naming.check_dependency(self._app, dependency, concurrency)
        changes: dict[str, Order | None] = {}
        if rate is not None:
            changes |= new_order(
                "rate", duration, subject=dependency, rate=naming.read("rate", per_second, rate)
            )
        if concurrency is not None:
            changes |= new_order("concurrency", duration, subject=dependency, concurrency=concurrency)
        if not changes:
            raise ConfigError("A limit needs a rate, a concurrency or both")
        return await self._change(changes)

    async def unlimit(self, dependency: str) -> Receipt:
        """Go back to the dependency's own settings."""
        name = naming.name("dependency", dependency)
        keys = order_key("rate", name), order_key("concurrency", name)
        async with self._desk() as desk:
            if not any(order.key in keys for order in desk.orders()):
                naming.check_dependency(self._app, name, None)
            return await desk.change(dict.fromkeys(keys))

    async def hold_level(
        self, level: Level | LevelName | Literal["auto"], *, duration: DurationLike | None = None
    ) -> Receipt:
        """Keep every worker at this level or above. `"auto"` leaves it to the signals again."""
        held = Level.NORMAL if str(level).strip().lower() == "auto" else level_named(level)
        if not held and duration is not None:
            raise ConfigError("Leaving the level to the signals takes no duration")
        return await self._change(
            new_order("level", duration, level=held) if held else {order_key("level"): None}
        )

    # Looking

    async def orders(self) -> list[Order]:
        async with self._desk() as desk:
            return desk.orders()

    async def workers(self) -> RollCall:
        """The status of each worker and replay of the group."""
        async with self._desk() as desk:
            return await desk.ask(status=True)

    async def why(
        self, source: str, *, tenant: str | None = None, key: str | None = None
    ) -> explanation.Explanation:
        """What keeps a source's messages waiting, or one tenant's, or one key's."""
        tenant = naming.tenant_of(naming.handler_of(self._app.handlers, source), tenant)
        about = Question(source=source, tenant=tenant, key=None if key is None else naming.name("key", key))
        async with self._desk() as desk:
            return await explanation.why(desk, about)

    async def examine(self) -> checkup.Checkup:
        """`check()`, and then the connection and the topics or queues. Creates nothing."""
        app = self._app
        app.check()
        async with app.connected() as broker:
            return await checkup.examine(broker, app.settings, app.handlers, app.dependencies.values())

    # Parked messages

    async def parked(self, source: str, **filters: Unpack[Filters]) -> AsyncGenerator[Parked]:
        """Oldest first. Looking changes nothing. To stop early, use `limit=` or `contextlib.aclosing`."""
        chooser = self._chooser(source, filters)
        async with self._app.connected() as broker, broker.parking(source) as parking:
            async for parked in chooser.choose(parking):
                yield parked

    async def count_parked(
        self, source: str, *, by: GroupBy = "reason", **filters: Unpack[Filters]
    ) -> Counter[str]:
        chooser = self._chooser(source, filters)
        async with self._app.connected() as broker, broker.parking(source) as parking:
            return await chooser.count(parking, by)

    async def redrive(
        self,
        source: str,
        *,
        rate: str | float | None = None,
        on_progress: OnResolved = _unwatched,
        **filters: Unpack[Filters],
    ) -> int:
        """Give parked messages back to the group, with no attempts and outside key order. Returns how many.

        With no `rate` they go as fast as the live workers take them.
        """
        chooser = self._chooser(source, filters)
        fixed = None if rate is None else naming.read("rate", per_second, rate)
        async with self._desk() as desk, desk.channel.broker.parking(source) as parking:
            pace: Pace = FixedRate(fixed) if fixed else WorkersPace(desk, source, chooser.tenant)
            count = await resolve(chooser.choose(parking), parking.redrive, pace, on_progress)
        log.info("Redrove %d parked messages of %r", count, source)
        return count

    async def purge(
        self, source: str, *, on_progress: OnResolved = _unwatched, **filters: Unpack[Filters]
    ) -> int:
        """Discard parked messages for good. Returns how many."""
        chooser, purged = self._chooser(source, filters), 0

        async def discard(batch: list[Parked]) -> None:
            nonlocal purged
            await parking.purge(batch)
            purged += len(batch)

        try:
            async with self._app.connected() as broker, broker.parking(source) as parking:
                return await resolve(chooser.choose(parking), discard, FullSpeed(), on_progress)
        finally:
            if purged:
                log.warning("Purged %d parked messages of %r", purged, source)

    # Replay

    async def plan_replay(
        self,
        source: str,
        *,
        since: MomentLike | None = None,
        until: MomentLike | None = None,
        offsets: OffsetsLike | None = None,
        queue: str | None = None,
        name: str | None = None,
    ) -> ReplayPlan:
        """Resolve and count a range, or find the one that `name` has. Nothing is stored or handled."""
        naming.check_backlog(self._app.handlers, source, queue)
        async with self._app.connected() as broker:
            return await replay_plan.plan(broker, source, name, since, until, offsets, queue)

    async def replay(
        self,
        source: str | ReplayPlan,
        *,
        since: MomentLike | None = None,
        until: MomentLike | None = None,
        offsets: OffsetsLike | None = None,
        queue: str | None = None,
        name: str | None = None,
        rate: str | float | None = None,
        metrics: str | int | None = None,
        on_progress: Callable[[ReplayReport], None] = _unwatched,
    ) -> ReplayReport:
        """Run the source's handlers over a range, in the background priority and outside key order.

        Returns when all of it is handled or parked. If it is cancelled or killed, the same `name` resumes it.
        It opens a port only if `metrics` gives one, as HOST:PORT.
        """
        address = Settings.check({"metrics": metrics}, "Replay").metrics
        fixed = None if rate is None else naming.read("rate", per_second, rate)
        if self._app.engine is not None:
            raise ConfigError("A replay is a worker of its own: run it where the app is not running")
        async with self._app.connected():
            if isinstance(source, str):
                source = await self.plan_replay(
                    source, since=since, until=until, offsets=offsets, queue=queue, name=name
                )
            elif (since, until, offsets, queue, name) != (None,) * 5:
                raise ConfigError("A plan has its range and its name already")
            if source.complete:
                return ReplayReport(source.range.name, source.total, remaining=0, complete=True)
            async with self._app.prepared(replay=source.range.name, replay_metrics=address) as engine:
                return await replay.run(engine, source, fixed, on_progress)

    @asynccontextmanager
    async def _desk(self) -> AsyncIterator[Desk]:
        async with self._app.connected() as broker, Desk.open(broker) as desk:
            yield desk

    async def _change(self, changes: Mapping[str, Order | None]) -> Receipt:
        async with self._desk() as desk:
            return await desk.change(changes)

    def _chooser(self, source: str, filters: Filters) -> Chooser:
        return Chooser(naming.handlers_of(self._app.handlers, source), filters, running_clock().wall())
