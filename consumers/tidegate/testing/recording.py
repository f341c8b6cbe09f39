"""What an engine did, noted without a middleware, which would send plain `def` handlers down another path."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from tidegate.history import History
from tidegate.message import Message
from tidegate.outcomes import Invalid
from tidegate.reasons import Reason
from tidegate.runtime.engine import Engine
from tidegate.runtime.intake import Intake
from tidegate.runtime.tally import Action
from tidegate.scheduling.job import Job
from tidegate.scheduling.route import Bind, Route


class Outcome(NamedTuple):
    message: Message
    reason: Reason
    attempts: int
    """The failures charged so far."""
    error: str


class Recording:
    def __init__(self) -> None:
        self.handled: list[Message] = []
        """In the order in which they finished."""
        self.deferred: list[Outcome] = []
        self.parked: list[Outcome] = []
        self.dropped: list[Outcome] = []
        self.errors: list[BaseException] = []
        """Everything that handlers and middleware raised."""

    def _record(self, engine: Engine) -> None:
        """Call it before the engine starts. Sources that match a pattern are prepared at any later time."""
        prepare = engine.prepare

        def prepare_recorded(name: str, *, is_replay: bool = False) -> Intake:
            intake = prepare(name, is_replay=is_replay)
            for route in intake.routes:
                self._record_route(route)
            return intake

        engine.prepare = prepare_recorded  # type: ignore[method-assign]
        engine.observer = self._note_outcome

    def _record_route(self, route: Route) -> None:
        route.on_success = lambda job: self.handled.append(job.message)
        route.call = partial(self._awaited, route.call)
        route.bind = route.bind and partial(self._bound, route.bind)

    def _bound(self, bind: Bind, job: Job) -> tuple[Callable[[Any], Any], Any]:
        function, body = bind(job)
        return partial(self._in_thread, function), body

    def _in_thread(self, function: Callable[[Any], Any], body: Any) -> Any:
        with self._noting_errors():
            result = function(body)
        return self._awaited(lambda step: step, result) if inspect.isawaitable(result) else result

    async def _awaited(self, start: Callable[[Any], Awaitable[Any]], argument: Any) -> None:
        with self._noting_errors():
            await start(argument)

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        # What `pytest.fail` raises is no `Exception`.
        except BaseException as error:
            if not isinstance(error, Invalid | asyncio.CancelledError | GeneratorExit):
                self.errors.append(error)
            raise

    def _note_outcome(self, action: Action, message: Message, history: History) -> None:
        getattr(self, action).append(
            Outcome(message, Reason(history.reason), history.attempts, history.error)
        )
