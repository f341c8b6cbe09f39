"""One admitted request: how long its answer took, and a 503 in place of an uncaught `Overloaded`."""

import sys
from collections.abc import Awaitable, Callable

from tidegate.asgi.http import Application, Event, Receive, Scope, Send
from tidegate.outcomes import Overloaded


class Exchange:
    def __init__(
        self,
        receive: Receive,
        send: Send,
        now: Callable[[], float],
        answered: Callable[[int, float], None],
        refuse: Callable[[Overloaded], Awaitable[None]],
    ) -> None:
        """`answered` gets the status and the time to the response's head, less any wait for the client."""
        self._receive = receive
        self._send = send
        self._now = now
        self._answered = answered
        self._refuse = refuse
        self._began = now()
        self._started = self._refused = self._uploaded = False

    async def serve(self, application: Application, scope: Scope) -> None:
        try:
            await application(scope, self.receive, self.send)
        except Exception as error:
            overload = _overload_in(error)
            if overload is None or self._started:
                self._start(500)
                raise
            if not self._refused:
                await self._refuse(overload)

    async def receive(self) -> Event:
        asked = self._now()
        event = await self._receive()
        # After the upload, a wait is that of a listener for the disconnect, which runs beside the work.
        if not self._uploaded:
            self._began += self._now() - asked
            self._uploaded = not event.get("more_body")
        return event

    async def send(self, event: Event) -> None:
        if self._refused:
            return
        if event["type"] == "http.response.start":
            # Starlette's outermost layer answers 500 while it handles the error, and only then raises it.
            if event["status"] == 500 and (overload := _overload_in(sys.exception())):
                self._refused = True
                await self._refuse(overload)
                return
            self._start(event["status"])
        await self._send(event)

    def _start(self, status: int) -> None:
        if not self._started:
            self._started = True
            self._answered(status, max(0.0, self._now() - self._began))


def _overload_in(error: BaseException | None) -> Overloaded | None:
    """A task group's errors count only if all are overloads, so that no real fault is hidden."""
    if isinstance(error, BaseExceptionGroup):
        inner = [_overload_in(one) for one in error.exceptions]
        return inner[0] if all(inner) else None
    return error if isinstance(error, Overloaded) else None
