"""From delivered messages to jobs: each one's handler, tenant and key."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tidegate.decoding import any_json
from tidegate.errors import ConfigError
from tidegate.handler import BROKER_ORDER, UNFINISHED
from tidegate.history import NO_HISTORY
from tidegate.message import Message
from tidegate.reasons import Reason
from tidegate.runtime.settlement import Fault
from tidegate.scheduling.holding import Holding
from tidegate.scheduling.job import UNDECODED, Job
from tidegate.scheduling.route import Route
from tidegate.selectors import Reader, Selection, name_reader, names, reader

_Label = tuple[Route, bytes | None, bytes | None, Any]
"""A message's route, tenant, key and decoded body."""


class Labels:
    """A body is decoded on arrival only if a selector looks into it. Otherwise that waits for the start."""

    def __init__(self, routes: Sequence[Route], *, keyed: bool) -> None:
        self._first = routes[0]
        handler = self._first.handler
        order_by = handler.order_by
        if order_by is BROKER_ORDER:
            order_by = Selection("key") if keyed else None
        self.ordered = order_by is not None
        self._routes = {value: route for route in routes for value in route.handler.routes}
        self._fallback = next((route for route in routes if not route.handler.routes), None)

        self._decoded = handler.selects_decoded
        self._parse: Callable[[Message], Any] = handler.decode if self._decoded else _json
        if handler.decoder:
            self._parse = partial(_at_once, handler.decode)
        naming = [handler.tenant, order_by, handler.route_by]
        screening = [option for route in routes for option in (route.handler.cost, route.handler.deadline)]
        self._parses = any(selection and selection.path for selection in naming)
        self.parses_later = handler.decodes_later and any(one and one.path for one in naming + screening)
        # Each handler's model may spell a field in its own way.
        self._names = {
            route: [
                name_reader(self._fitted(one, route), route=one is handler.route_by) if one else None
                for one in naming
            ]
            for route in routes
        }
        self._cannot_fail = not handler.route_by and all(
            selection is None or selection.kind in ("key", "header") for selection in naming
        )
        self._naming = handler.tenant, order_by
        self._fields: dict[tuple[Selection, Route], Reader] = {}

    def jobs(self, messages: list[Message], holding: Holding, now: float) -> list[Job]:
        if self._cannot_fail:
            tenants, keys = (names(messages, selection) for selection in self._naming)
            route, named = self._first, zip(messages, tenants, keys, strict=False)
            return [Job(message, route, tenant, key, holding, now) for message, tenant, key in named]
        return [self.job(message, UNDECODED, holding, now) for message in messages]

    def job(self, message: Message, body: Any, holding: Holding, now: float) -> Job:
        """`body` is the decoded one, a `Fault` if decoding failed, or `UNDECODED`."""
        route, tenant, key, body = self._label(message, body)
        job = Job(message, route, tenant, key, holding, now)
        job.body = body
        if type(body) is Fault:
            job.history = job.history or NO_HISTORY
        return job

    def field(self, selection: Selection, job: Job) -> Any:
        """A field of a job's body, for the checks before its start."""
        body = job.body
        if body is UNDECODED:
            if self.parses_later:
                # An asynchronous decoder's value is used up by the first attempt, which was checked.
                return None
            body = self._parse(job.message)
            if self._decoded:
                job.body = body
        if (fitted := (selection, job.route)) not in self._fields:
            self._fields[fitted] = reader(self._fitted(*fitted))
        return self._fields[fitted](job.message, body)

    def _label(self, message: Message, body: Any) -> _Label:
        if type(body) is Fault:
            return self._first, None, None, body
        try:
            if self._parses and body is UNDECODED:
                body = self._parse(message)
            route = self._route_of(message, body) if self._first.handler.route_by else self._first
            if route is None:
                return self._first, None, None, Fault(Reason.UNROUTED)
            read_tenant, read_key, _ = self._names[route]
            tenant = read_tenant(message, body) if read_tenant else None
            key = read_key(message, body) if read_key else None
        except Exception as error:
            return self._first, None, None, Fault(Reason.INVALID, error)
        return route, tenant, key, body if self._decoded else UNDECODED

    def _route_of(self, message: Message, body: Any) -> Route | None:
        for _, _, read in self._names.values():
            if read and (value := read(message, body)) is not None:
                return self._routes.get(value, self._fallback)
        return self._fallback

    def _fitted(self, selection: Selection, route: Route) -> Selection:
        return route.handler.fitted(selection, decoded=self._decoded)


def _at_once(decode: Callable[[Message], Any], message: Message) -> Any:
    """Only a call shows that a plain decoder is asynchronous, and by then the message cannot wait."""
    body = decode(message)
    if not isinstance(body, UNFINISHED):
        return body
    if inspect.iscoroutine(body):
        body.close()
    raise ConfigError("a selector reads the body, so an asynchronous decoder= must be an `async def`")


def _json(message: Message) -> Any:
    return None if message.body is None else any_json(message.body)
