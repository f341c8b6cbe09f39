"""A worker's place in the fleet: it beats, obeys orders, holds leases and answers operators."""

import asyncio
import logging
import math
import os
import secrets
import socket
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from tidegate.errors import BrokerError, TidegateError
from tidegate.operations import wire
from tidegate.operations.channel import Channel, send
from tidegate.operations.findings import explain
from tidegate.operations.obeying import Obedience
from tidegate.operations.peers import BEAT_EVERY, IDLE, LEASE, Peers
from tidegate.operations.tasks import background
from tidegate.operations.wire import Answer, Ask, Beat
from tidegate.runtime.engine import Engine
from tidegate.telemetry.snapshot import Status
from tidegate.telemetry.status import fresh

log = logging.getLogger("tidegate")

# Others answer a hello on their next tick. A newcomer takes no share of a rate until this long after it.
_INTRODUCTIONS = 0.5
_GOODBYE_WITHIN = 1.0
# Two round trips to a distant broker, as the first look opens channels. An operator waits 2 s for the answer.
_BACKLOG_WITHIN = 0.8
_ASKS_WAITING = 16
# About 1 KB each, and an answer must fit in one message.
_SOURCES_REPORTED = 300


class Member:
    def __init__(self, engine: Engine, replay: str | None) -> None:
        # Containers may share a host name and a pid, and namesakes would take each other's beats for echoes.
        self.name = f"{socket.gethostname()[:100]}-{os.getpid()}-{secrets.token_hex(4)}"
        self._engine = engine
        self._clock = engine.clock
        self._replay = replay
        self._channel = Channel(engine.broker, self._hear)
        self._channel.on_orders = self._obey
        self._obedience = Obedience(engine, is_replay=replay is not None)
        self._peers = Peers(engine, is_replay=replay is not None)
        self._due = asyncio.Event()
        self._asks: asyncio.Queue[Ask] = asyncio.Queue(_ASKS_WAITING)
        self._serial = 0
        self._sent: deque[tuple[int, float]] = deque(maxlen=64)
        self._state: list[object] = []
        self._regular_at = self._contact_until = -math.inf
        self._introduced_at = math.inf
        self._news = self._greeted = self._failing = False

    @asynccontextmanager
    async def joined(self) -> AsyncIterator[None]:
        governor = self._engine.governor
        governor.added.append(self._obedience.limit)
        governor.before_tick.append(self._peers.observe)
        governor.after_tick.insert(0, self._tick)
        try:
            async with background(self._channel.listen()):
                try:
                    await self._channel.opened()
                except BrokerError as error:
                    log.error("%s. Until it can, no order is obeyed, and group-wide rates trickle", error)
                try:
                    async with background(self._beat(), self._answer()):
                        yield
                finally:
                    await self._leave()
        finally:
            governor.added.remove(self._obedience.limit)
            governor.before_tick.remove(self._peers.observe)
            governor.after_tick.remove(self._tick)

    def _obey(self) -> None:
        self._obedience.follow(self._channel.book)
        self._grant(self._clock.now())

    def _hear(self, key: str, value: bytes | None) -> None:
        now = self._clock.now()
        if key == wire.BEAT and (beat := Beat.unpack(value)):
            if beat.worker == self.name:
                self._echoed(beat.serial, now)
                self._grant(now)
            else:
                self._peers.hear(beat, now)
                self._news = True
                self._greeted |= beat.hello
        elif key == wire.ASK and (ask := Ask.unpack(value)) and not self._asks.full():
            self._asks.put_nowait(ask)

    def _echoed(self, serial: int, now: float) -> None:
        for sent, at in self._sent:
            if sent == serial and now < at + LEASE:
                if now > self._contact_until:
                    self._introduced_at = now + _INTRODUCTIONS
                self._contact_until = max(self._contact_until, at + LEASE)
        for lease in self._obedience.leases.values():
            lease.echoed(serial)

    def _grant(self, now: float) -> None:
        until = self._contact_until if now >= self._introduced_at else -math.inf
        for name, lease in self._obedience.leases.items():
            lease.grant(self._peers.parties(name), until, now)

    def _tick(self, now: float) -> None:
        governor, peers = self._engine.governor, self._peers
        regular = now - self._regular_at >= BEAT_EVERY - 1e-3
        if self._engine.broker.blocked and now <= self._contact_until:
            # Nobody can claim more while nobody can publish, so the shares stand as they are.
            self._contact_until = now + LEASE
            peers.keep_all(now)
        if regular:
            self._regular_at = now
            peers.forget_silent(now)
        if regular or self._news:
            peers.compare_limits(regular=regular)
            peers.apply(now)
        if self._channel.book.drop_expired(self._clock.wall()):
            self._obey()
        urgent = [lease.measure(peers.parties(name), now) for name, lease in self._obedience.leases.items()]
        self._grant(now)
        # Others act on a level, and stand by with their limits cut during a round of probing.
        state: list[object] = [
            (governor.classifier.level(name), one.adaptive and one.adaptive.news)
            for name, one in (governor.bulkheads.items() if peers else ())
        ]
        if regular or any(urgent) or self._greeted or state != self._state:
            self._due.set()
        self._state, self._news, self._greeted = state, False, False

    async def _beat(self) -> None:
        while True:
            await self._channel.ready.wait()
            self._due.clear()
            if not self._engine.broker.blocked:
                await self._send(wire.BEAT, self._next_beat())
            await self._due.wait()

    def _next_beat(self) -> Beat:
        now, leases = self._clock.now(), self._obedience.leases
        self._serial += 1
        self._sent.append((self._serial, now))
        uses = {
            name: self._peers.use(one, leases[name].claim(self._serial, now) if name in leases else None, now)
            for name, one in self._engine.governor.bulkheads.items()
        }
        return Beat(
            worker=self.name,
            serial=self._serial,
            replay=self._replay,
            hello=now > self._contact_until,
            uses={name: use for name, use in uses.items() if use != IDLE},
        )

    async def _answer(self) -> None:
        while True:
            ask = await self._asks.get()
            status = await fresh(self._engine, _BACKLOG_WITHIN) if ask.status or ask.about else None
            orders = self._obedience.orders
            # Only a change needs them listed. `top` and redrives keep asking, and every worker hears it all.
            listed = {} if ask.status or ask.about else orders
            answer = Answer(
                id=ask.id,
                worker=self.name,
                replay=self._replay,
                peers=[beat.worker for beat in self._peers],
                orders={key: order.id for key, order in listed.items()},
                wall=self._clock.wall(),
                status=_abridged(status) if status and ask.status else None,
                finding=explain(self._engine, status, orders, ask.about) if ask.about and status else None,
            )
            await self._send(wire.ANSWER, answer)

    async def _send(self, key: str, value: wire.Value) -> None:
        try:
            await send(self._engine.broker, key, value.pack())
        except TidegateError as error:
            if not self._failing:
                log.warning("The fleet cannot hear this worker, so group-wide rates will trickle: %s", error)
            self._failing = True
        else:
            if self._failing:
                log.info("The fleet hears this worker again")
            self._failing = False

    async def _leave(self) -> None:
        """Frees its shares at once. If this is not heard, they come free when their leases run out."""
        self._contact_until = -math.inf
        self._grant(self._clock.now())
        if self._serial and self._engine.broker.connected:
            with suppress(TidegateError, TimeoutError):
                async with asyncio.timeout(_GOODBYE_WITHIN):
                    goodbye = Beat(worker=self.name, serial=self._serial + 1, leaving=True)
                    await send(self._engine.broker, wire.BEAT, goodbye.pack())


def _abridged(status: Status) -> Status:
    busiest = sorted(status.sources, key=lambda each: (not each.troubles, -(each.backlog or 0), -each.rate))
    return status.model_copy(update={"sources": busiest[:_SOURCES_REPORTED]})
