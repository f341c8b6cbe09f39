"""Puts standing orders, and the configured rates, into force in one worker."""

import logging
from collections import defaultdict

from tidegate.dependencies.bulkhead import Bulkhead
from tidegate.operations.orders import Order, OrderBook, order_key
from tidegate.operations.shares import Lease
from tidegate.operations.throttle import THROTTLE
from tidegate.overload.levels import Level
from tidegate.runtime.engine import Engine
from tidegate.selectors import as_name

log = logging.getLogger("tidegate")


class Obedience:
    def __init__(self, engine: Engine, *, is_replay: bool) -> None:
        self.orders: dict[str, Order] = {}
        """Those in force, by key."""
        self.leases: dict[str, Lease] = {}
        """One for each dependency that has a rate."""
        self._engine = engine
        self._is_replay = is_replay
        for bulkhead in engine.governor.bulkheads.values():
            self.limit(bulkhead)

    def follow(self, book: OrderBook) -> None:
        engine, before = self._engine, self.orders
        book.drop_expired(engine.clock.wall())
        self.orders = book.by_key()
        if self.orders == before:
            return
        for key in before.keys() - self.orders.keys():
            log.info("An order has ended: %s", before[key])
        sources: set[str] = set()
        tenants: dict[str, set[bytes | None]] = defaultdict(set)
        for key, order in self.orders.items():
            if (old := before.get(key)) is not order and old != order:
                log.warning("Obeying an order: %s", order)
            if order.kind == "pause" and order.subject is not None:
                if order.tenant is None:
                    sources.add(order.subject)
                else:
                    tenants[order.subject].add(as_name(order.tenant))
        engine.steering.paused_sources, engine.steering.paused_tenants = sources, dict(tenants)
        if (forced := self.orders.get(order_key("level"))) != before.get(order_key("level")):
            engine.governor.forced = (forced and forced.level) or Level.NORMAL
        for bulkhead in engine.governor.bulkheads.values():
            self.limit(bulkhead)
        for intake in engine.intakes.values():
            engine.steer(intake, engine.clock.now())

    def limit(self, bulkhead: Bulkhead) -> None:
        name, settings = bulkhead.family, bulkhead.settings
        if name == THROTTLE:
            return
        order = self.orders.get(order_key("concurrency", name))
        bulkhead.ceiling = (order and order.concurrency) or settings.max_concurrency
        bulkhead.limit = min(bulkhead.limit, bulkhead.ceiling)
        order = self.orders.get(order_key("rate", name))
        rate = order.rate if order else settings.rate
        if rate is None:
            self.leases.pop(name, None)
            bulkhead.bucket = None
            return
        if name not in self.leases:
            self.leases[name] = Lease(self._engine.clock.now(), is_replay=self._is_replay)
        self.leases[name].cover(bulkhead, rate)
