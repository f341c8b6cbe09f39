"""The application: its handlers, dependencies and settings, and the ways to run it."""

import asyncio
import inspect
import logging
import os
from annotationlib import Format
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from tidegate.broker import Broker
from tidegate.connection import Connection
from tidegate.decoding import is_async
from tidegate.dependencies.dependency import Dependency
from tidegate.errors import ConfigError, TidegateError
from tidegate.handler import Handler
from tidegate.operations import naming
from tidegate.operations.api import Operations
from tidegate.operations.member import Member
from tidegate.overload.classifier import EXPIRY
from tidegate.overload.feature import Feature
from tidegate.overload.governor import PROCESS, Governor, UserSignal
from tidegate.overload.levels import Level, LevelName, level_named
from tidegate.overload.thresholds import DEFAULTS
from tidegate.publishing import Headers, encode_body, encode_headers
from tidegate.router import Router
from tidegate.runtime.calling import Middleware
from tidegate.runtime.engine import Engine
from tidegate.runtime.shutdown import run_until, stopped_by_signals
from tidegate.selectors import as_name
from tidegate.settings import DependencySettings, Settings, load_settings, refuse_strays, thresholds_for
from tidegate.shielding import shielded
from tidegate.telemetry.server import serving
from tidegate.telemetry.tracing import publish, tracing_middleware
from tidegate.units import DurationLike, seconds

log = logging.getLogger("tidegate")

Lifespan = Callable[[], AsyncIterator[Any] | AbstractAsyncContextManager[Any]]
ConfigFile = str | os.PathLike[str] | None


class App(Router, Operations):
    """`broker` is a URL or an adapter. The other keywords are settings, as in `tidegate.toml`."""

    def __init__(
        self, broker: str | Broker | None = None, *, group: str | None = None, **settings: Any
    ) -> None:
        super().__init__()
        self._adapter = broker if isinstance(broker, Broker) else None
        url = None if self._adapter else broker
        self._code = Settings.check({"broker": url, "group": group, **settings}, "App")
        self._settings: Settings | None = None
        self._file: ConfigFile = None
        self._overrides = Settings.check({}, "Settings")
        self.dependencies: dict[str, Dependency] = {}
        self.engine: Engine | None = None
        """Set while the app is running."""
        self._signals: dict[str, UserSignal] = {}
        self._lifespans: list[Callable[[], AbstractAsyncContextManager[Any]]] = []
        self._middleware: list[Middleware] = []
        self._connection: Connection | None = None
        self._governor: Governor | None = None
        self._stop: Callable[[], object] | None = None

    # Declaring

    def dependency(
        self,
        name: str,
        *,
        max_concurrency: int | None = None,
        adaptive: bool = True,
        rate: str | float | None = None,
        timeout: DurationLike | None = None,
    ) -> Dependency:
        """Name something that handlers call, to give it an adaptive limit, a breaker and a level."""
        if not isinstance(name, str) or not name or name == PROCESS or ":" in name:
            raise ConfigError(f"A dependency needs a name other than {PROCESS!r}, with no colon in it")
        if name in self.dependencies:
            raise ConfigError(f"There is already a dependency named {name!r}")
        given = {"max_concurrency": max_concurrency, "adaptive": adaptive, "rate": rate, "timeout": timeout}
        options = {key: value for key, value in given.items() if value is not None}
        settings = DependencySettings.check(options, f"Dependency {name!r}")
        dependency = self.dependencies[name] = Dependency(name, settings, self.governor)
        if self._governor is not None:
            self._governor.add(name, settings)
        return dependency

    def feature(self, name: str, *, off_at: Level | LevelName | None = None) -> Feature:
        """Optional work, switched off from the level `off_at`, or else where the policy table says."""
        return Feature(name, None if off_at is None else level_named(off_at), self.governor)

    def signal(
        self,
        name: str,
        read: Callable[[], float | Awaitable[float | None] | None],
        *,
        dependency: Dependency | str | None = None,
        every: DurationLike = 1.0,
        **thresholds: DurationLike,
    ) -> None:
        """Let a reading of your own raise the level of a dependency, or of the whole process.

        `thresholds` are `elevated`, `degraded`, `severe` and `critical`, their `_exit` values, and
        `stable_for`. `read` runs on the event loop, and may be a coroutine function.
        """
        if name in DEFAULTS or name in self._signals:
            raise ConfigError(f"There is already a signal named {name!r}")
        where = f"Signal {name!r}"
        if not 0 < (period := naming.read(f"{where}: every", seconds, every)) < EXPIRY:
            raise ConfigError(f"{where}: every= must be under {EXPIRY:g} s, when a reading expires")
        checked = Settings.check({"signals": {name: thresholds}}, "App").signals[name]
        subject = (
            PROCESS if dependency is None else naming.dependency_name(dependency, self.dependencies, where)
        )
        self._signals[name] = UserSignal(read, checked, subject, period)
        if self._governor is not None:
            self._governor.watch(name, self._signals[name])

    def lifespan[L: Lifespan](self, function: L) -> L:
        """Decorate an async generator: up to its `yield` runs before any handler, and the rest after all."""
        if inspect.isasyncgenfunction(function):
            self._lifespans.append(asynccontextmanager(function))
        elif inspect.isasyncgenfunction(inspect.unwrap(function)):
            self._lifespans.append(function)  # type: ignore[arg-type]
        else:
            raise ConfigError("@app.lifespan takes an `async def` with no parameters and one `yield`")
        return function

    def middleware[M: Middleware](self, function: M) -> M:
        """Decorate `async def wrap(ctx, call_next)`. It runs around each call, the first one outermost."""
        try:
            inspect.signature(function, annotation_format=Format.FORWARDREF).bind(None, None)
        except TypeError:
            raise ConfigError("@app.middleware takes `async def wrap(ctx, call_next)`") from None
        if not is_async(function):
            raise ConfigError("@app.middleware takes an `async def`, also around plain handlers")
        self._middleware.append(function)
        return function

    # Settings and state

    @property
    def settings(self) -> Settings:
        """Those in the code, with the file's and the environment's over them. Read on first use."""
        return self._settings or self.configure()

    def configure(self, file: ConfigFile = None, **overrides: Any) -> Settings:
        """Read the settings again, from `file` if given. `overrides` win over everything.

        The file and the overrides of earlier calls stay, unless this one replaces them.
        """
        file, given = file or self._file, self._overrides.overlaid(Settings.check(overrides, "Settings"))
        self._settings = load_settings(self._code, file, given)
        self._file, self._overrides = file, given
        return self._settings

    def check(self) -> None:
        """Raise `ConfigError` if the handlers, dependencies and settings do not fit together."""
        if not self.handlers:
            raise ConfigError("The app has no handlers: decorate a function with @app.handler(SOURCE)")
        for handler in self.handlers:
            for used in handler.uses:
                naming.dependency_name(used, self.dependencies, f"Handler {handler.name!r}")
        if not any(handler.patterns for handler in self.handlers):
            names = [name for handler in self.handlers for name in handler.names]
            refuse_strays("sources", self.settings.sources, names)
        private = [handler.private_dependency for handler in self.handlers]
        refuse_strays("dependencies", self.settings.dependencies, [*self.dependencies, *private])
        refuse_strays("signals", self.settings.signals, [*DEFAULTS, *self._signals])
        self._check_thresholds()

    def governor(self) -> Governor:
        """The limits and levels on the running loop. They start on first use, with or without a broker."""
        loop, governor = asyncio._get_running_loop(), self._governor
        if governor is not None and (governor.loop is loop or governor.loop.is_running()):
            if loop is not None and governor.loop is not loop:
                raise TidegateError("The app is in use on another event loop")
            return governor
        if loop is None:
            raise TidegateError("Dependencies and features need a running event loop: use app.running()")
        self._check_thresholds()
        governor = self._governor = Governor(self.settings)
        for dependency in self.dependencies.values():
            governor.add(dependency.name, dependency.settings)
        for name, user_signal in self._signals.items():
            governor.watch(name, user_signal)
        return governor

    @property
    def level(self) -> Level:
        """The highest level of the process and of any dependency."""
        governor = self.governor()
        return governor.level(list(governor.bulkheads))

    # Running

    def connected(self, broker: Broker | None = None) -> AbstractAsyncContextManager[Broker]:
        """Keep a connection open, to publish many messages from an app that is not running."""
        if self._connection is None or not self._connection.users:
            self._connection = Connection(self.settings, self._adapter, broker, self._connection)
        elif broker is not None and broker is not self._connection.broker:
            raise TidegateError("The app is connected to another broker: leave `app.connected()` first")
        return self._connection.use()

    async def publish(
        self, target: str, body: Any, *, key: str | bytes | int | None = None, headers: Headers = ()
    ) -> None:
        """Send bytes, text, or anything else as JSON. Returns once the broker has confirmed."""
        message = encode_body(body), as_name(key), encode_headers(headers)
        if self.engine is not None:
            if asyncio.get_running_loop() is not self.engine.governor.loop:
                raise TidegateError("The app runs on another event loop: use app.publish_from_thread")
            await publish(self.engine.broker, target, *message)
            return
        async with self.connected() as broker:
            await publish(broker, target, *message)

    def publish_from_thread(
        self, target: str, body: Any, *, key: str | bytes | int | None = None, headers: Headers = ()
    ) -> None:
        """`publish` for a plain `def` handler, or any other thread, while the app is running."""
        if self.engine is None or asyncio._get_running_loop() is self.engine.governor.loop:
            raise TidegateError("publish_from_thread is for a running app's threads: use `await app.publish`")
        sending = self.publish(target, body, key=key, headers=headers)
        asyncio.run_coroutine_threadsafe(sending, self.engine.governor.loop).result()

    @asynccontextmanager
    async def running(self, *, broker: Broker | None = None) -> AsyncIterator[None]:
        """Consume for as long as the block lasts, and then drain. `broker` replaces the app's own."""
        async with self.prepared(broker) as engine:
            await engine.start()
            sources = ", ".join(map(repr, engine.intakes)) or "no source yet"
            log.info("Running %s in group %r", sources, self.settings.group)
            yield

    async def run(self) -> None:
        """Consume until SIGTERM, SIGINT or `stop()`, and then drain. A second signal stops at once."""
        stop = asyncio.Event()
        self._stop = partial(asyncio.get_running_loop().call_soon_threadsafe, stop.set)
        try:
            with stopped_by_signals(stop, self.settings.grace):
                await run_until(stop, self.running())
        finally:
            self._stop = None

    def stop(self) -> None:
        """Make `run()` drain and return. Any thread may call it."""
        if (stop := self._stop) is not None:
            stop()

    @asynccontextmanager
    async def prepared(
        self,
        broker: Broker | None = None,
        replay: str | None = None,
        replay_metrics: tuple[str, int] | None = None,
    ) -> AsyncIterator[Engine]:
        """An engine that is connected and inside the lifespans, and reads nothing yet.

        `replay` is the name under which the fleet sees it, if it is not a live worker. It serves
        `replay_metrics`, since the port in the settings is a live worker's, which may be on this host.
        """
        if self.engine is not None:
            raise TidegateError("The app is running already")
        self.check()
        async with AsyncExitStack() as stack:
            connected = await stack.enter_async_context(self.connected(broker))
            governor = self.governor()
            stack.callback(self._retire, governor)
            governor.excuse_signals(True)
            for lifespan in self._lifespans:
                await stack.enter_async_context(lifespan())
            governor.excuse_signals(False)
            stack.callback(governor.excuse_signals, True)
            middleware = [*tracing_middleware(connected, self.settings), *self._middleware]
            engine = self.engine = Engine(connected, governor, self.handlers, middleware)
            await stack.enter_async_context(
                serving(engine, self.settings.metrics if replay is None else replay_metrics)
            )
            stopping = AsyncExitStack()
            stack.push_async_callback(shielded, stopping.aclose)
            # Joined before the engine reads anything, and left once it has drained.
            await stopping.enter_async_context(Member(engine, replay).joined())
            stopping.push_async_callback(engine.stop, self.settings.grace)
            yield engine

    def _check_thresholds(self) -> None:
        for name, own in (DEFAULTS | {name: one.thresholds for name, one in self._signals.items()}).items():
            thresholds_for(name, own, self.settings.signals)

    def _retire(self, governor: Governor) -> None:
        governor.close()
        self.engine = self._governor = None

    def _add(self, handler: Handler) -> None:
        if self.engine is not None:
            raise ConfigError(
                "the app is running: register handlers first, or use a pattern for later sources"
            )
        super()._add(handler)
