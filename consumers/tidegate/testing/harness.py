"""The real engine on the embedded broker, with a record of what it did."""

import asyncio
from contextlib import AsyncExitStack, ExitStack, suppress
from typing import Any, Self

import looptime

from tidegate.app import App
from tidegate.clock import start_from_now
from tidegate.dependencies.calls import TICK
from tidegate.errors import BrokerError, TidegateError
from tidegate.message import Message
from tidegate.operations.naming import handler_of
from tidegate.overload.levels import Level, LevelName, level_named
from tidegate.publishing import Headers, encode_body, encode_headers
from tidegate.runtime.engine import Engine
from tidegate.selectors import as_name
from tidegate.testing.recording import Recording
from tidegate.units import DurationLike, seconds
from tidegate_memory import Memory

_INSTANT = 1e-4
_PATIENCE = 3600.0
# Work that push-back holds is about to run, until no message has been handled for this long.
_BRIEF_PUSH_BACK = 1.0


class Harness(Recording):
    """`async with Harness(app) as harness:` runs the app, with its lifespans and middleware.

    Inside the block the running loop's clock jumps over every wait, unless `virtual=False`. Use that for
    handlers that await real sockets, which a jumping clock would time out.
    """

    def __init__(self, app: App, *, virtual: bool = True) -> None:
        super().__init__()
        self.app = app
        self.broker = Memory()
        self._virtual = virtual
        self._clock = ExitStack()
        self._running = AsyncExitStack()
        self._forced = Level.NORMAL

    async def __aenter__(self) -> Self:
        loop = asyncio.get_running_loop()
        with ExitStack() as clock:
            if self._virtual and not getattr(loop, "looptime_on", False):
                if not isinstance(loop, asyncio.BaseEventLoop):
                    raise TidegateError("A virtual clock needs asyncio's own event loop: pass virtual=False")
                start = None if hasattr(loop, "looptime_on") else loop.time()
                patched = looptime.patch_event_loop(loop, _enabled=False)
                # Under pytest it is patched already, to spin 42 times before each step of its clock.
                patched.setup_looptime(start=start, noop_cycles=0)
                clock.enter_context(patched.looptime_enabled())
                start_from_now(loop)
            await self._start()
            self._clock = clock.pop_all()
        return self

    async def __aexit__(self, *error: object) -> None:
        with self._clock:
            await self._running.aclose()

    @property
    def engine(self) -> Engine:
        if self.app.engine is None:
            raise TidegateError("The harness is not running: use `async with Harness(app) as harness:`")
        return self.app.engine

    def put(
        self,
        source: str,
        body: Any,
        *,
        key: str | bytes | int | None = None,
        headers: Headers = (),
        age: DurationLike = 0,
    ) -> None:
        """Add a message, as `app.publish` would, and do not wait. `age` dates it back."""
        handler_of(self.app.handlers, source)
        timestamp = self.engine.clock.wall() - seconds(age)
        self.broker.append(source, encode_body(body), as_name(key), encode_headers(headers), timestamp)

    async def send(
        self,
        source: str,
        body: Any,
        *,
        key: str | bytes | int | None = None,
        headers: Headers = (),
        age: DurationLike = 0,
    ) -> None:
        """`put`, and then `idle`."""
        self.put(source, body, key=key, headers=headers, age=age)
        await self.idle()

    async def idle(self) -> None:
        """Wait until no handler runs or is about to. Retries that are not due, and paused work, stay."""
        now, handled, pause = self.engine.clock.now, len(self.handled), _INSTANT
        began = handled_at = now()
        while now() - began < _PATIENCE:
            await asyncio.sleep(pause)
            if len(self.handled) != handled:
                handled, handled_at = len(self.handled), now()
            stalled = now() - handled_at > _BRIEF_PUSH_BACK
            if not (self._busy(stalled=stalled) or await self._found_source()):
                return
            pause = min(2 * pause, TICK)
        raise TidegateError("Handlers are still running after an hour")

    async def advance(self, duration: DurationLike) -> None:
        """Let this much time pass, with everything that falls due in it."""
        await asyncio.sleep(seconds(duration) + _INSTANT)

    def force_level(self, level: Level | LevelName | None) -> None:
        """Raise every handler to a level, as an operator would. `None` ends that."""
        self._forced = self.engine.governor.forced = level_named(level or Level.NORMAL)
        for intake in self.engine.intakes.values():
            self.engine.steer(intake, self.engine.clock.now())

    async def restart(self, *, crash: bool = False) -> None:
        """Stop and start the app. With `crash`, running handlers are cancelled and nothing more is stored."""
        if crash:
            self.broker.crash()
            for intake in self.engine.intakes.values():
                await intake.revoke(0)
            # A lifespan may publish as it closes, which a process that died would not have.
            with suppress(BrokerError):
                await self._running.aclose()
        await self._running.aclose()
        await self._start()

    def published(self, target: str) -> list[Message]:
        """Everything sent to `target`, by the app or by the test."""
        return self.broker.published(target)

    def pending(self, source: str) -> int:
        """How many of a source's messages are neither handled, parked nor dropped."""
        handler_of(self.app.handlers, source)
        return self.broker.unsettled(source, str(self.app.settings.group))

    async def _start(self) -> None:
        async with AsyncExitStack() as stack:
            engine = await stack.enter_async_context(self.app.prepared(self.broker))
            self._record(engine)
            engine.governor.forced = max(engine.governor.forced, self._forced)
            await engine.start()
            self._running = stack.pop_all()

    async def _found_source(self) -> bool:
        """The test or a handler may have just created one that matches a pattern."""
        known = len(self.engine.intakes)
        await self.engine.discover()
        return len(self.engine.intakes) > known

    def _busy(self, *, stalled: bool) -> bool:
        engine, now = self.engine, self.engine.clock.now()
        ready = any(
            not (stalled and any(bulkhead.is_pushing_back(now) for bulkhead in route.bulkheads))
            for route in engine.routes
            if (route.queue.ring or route.retries) and not route.paused and not route.breaker_open
        )
        storing = any(
            intake.undecoded
            or intake.settlement.attempts.doubted
            or (intake.holding and intake.holding.tasks)
            for intake in engine.intakes.values()
        )
        return ready or storing or bool(engine.workers.jobs())
