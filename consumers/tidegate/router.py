"""Registering handlers."""

import re
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, Literal

from tidegate.decoding import Decoder
from tidegate.dependencies.dependency import Dependency
from tidegate.errors import ConfigError
from tidegate.handler import BROKER_ORDER, Handler, SourceName
from tidegate.overload.levels import Priority
from tidegate.retry import Retry
from tidegate.selectors import Selection, Selector, parse_deadline, parse_selector
from tidegate.settings import SourceSettings
from tidegate.units import DurationLike


class Router:
    """A module's handlers, for `app.include`."""

    def __init__(self) -> None:
        self.handlers: list[Handler] = []
        self._parents: list[Router] = []

    def include(self, router: Router) -> None:
        """Take on the router's handlers, and any that it gets later."""
        router._parents.append(self)
        for handler in router.handlers:
            self._add(handler)

    def handler[F: Callable[..., Any]](
        self,
        source: SourceName | Sequence[SourceName],
        *,
        priority: Priority | None = None,
        uses: Dependency | str | Sequence[Dependency | str] = (),
        tenant: Selector | None = None,
        order_by: Selector | EllipsisType | None = ...,
        retry: Retry | None = None,
        decoder: Decoder | None = None,
        max_concurrency: int | None = None,
        timeout: DurationLike | None = None,
        cost: Selector | None = None,
        max_cost: float | None = None,
        deadline: Selector | DurationLike | None = None,
        on_expired: Literal["park", "drop"] | None = None,
        batch_size: int | None = None,
        batch_wait: DurationLike | None = None,
        route_by: Selector | None = None,
        when: object = (),
        on_unrouted: Literal["park", "skip"] | None = None,
        name: str | None = None,
    ) -> Callable[[F], F]:
        """Run the decorated function for each message of a source, a list of sources or a pattern."""
        sources = several(source)
        if not sources or not all(isinstance(one, str | re.Pattern) and one for one in sources):
            raise ConfigError('A handler needs the name of its source, as in @app.handler("payments")')
        options = {
            "priority": priority,
            "max_concurrency": max_concurrency,
            "timeout": timeout,
            "max_cost": max_cost,
            "on_expired": on_expired,
            "on_unrouted": on_unrouted,
            "batch_size": batch_size,
            "batch_wait": batch_wait,
        }

        def register(function: F) -> F:
            label = name or getattr(getattr(function, "func", function), "__name__", type(function).__name__)
            where = f"Handler {label!r}"
            settings = SourceSettings.check({k: v for k, v in options.items() if v is not None}, where)
            try:
                if not isinstance(retry, Retry | None):
                    raise ConfigError(
                        "retry= takes a tidegate.Retry, as in Retry(stop=stop_after_attempt(5))"
                    )
                if not all(isinstance(one, Dependency | str) for one in several(uses)):
                    raise ConfigError("uses= takes what app.dependency() returned, or its name")
                handler = Handler(
                    function=function,
                    name=str(label),
                    sources=sources,
                    settings=settings,
                    uses=several(uses),
                    retry=retry or Retry(),
                    decoder=decoder,
                    tenant=_selection("tenant", tenant),
                    order_by=BROKER_ORDER if order_by is ... else _selection("order_by", order_by),
                    cost=_selection("cost", cost),
                    deadline=None if deadline is None else parse_deadline(deadline),
                    route_by=_selection("route_by", route_by),
                    when=several(when),
                )
                self._add(handler)
            except ConfigError as error:
                raise ConfigError(f"{where}: {error}") from None
            return function

        return register

    def _add(self, handler: Handler) -> None:
        if handler in self.handlers:
            return
        for source in handler.sources:
            if isinstance(source, str):
                check_sharing(source, [*(other for other in self.handlers if other.reads(source)), handler])
        for parent in self._parents:
            parent._add(handler)
        self.handlers.append(handler)


def check_sharing(source: str, handlers: Sequence[Handler]) -> None:
    """Handlers on one source must split its messages, and agree on what belongs to the source."""
    first, *others = handlers
    taken = first.routes or {None}
    for other in others:
        both = f"{first.name!r} and {other.name!r} both read {source!r}"
        if not (first.route_by and other.route_by):
            raise ConfigError(f"{both}; give each route_by= and when=, or use two groups")
        for option in ("route_by", "tenant", "order_by", "decoder"):
            if getattr(first, option) != getattr(other, option):
                raise ConfigError(f"{both}, so they need the same {option}=")
        if taken & (other.routes or {None}):
            raise ConfigError(f"{other.name!r} and another handler take the same messages of {source!r}")
        taken = taken | (other.routes or {None})


def _selection(option: str, selector: Selector | None) -> Selection | None:
    return None if selector is None else parse_selector(option, selector)


def several(value: Any) -> list[Any]:
    return list(dict.fromkeys(value)) if isinstance(value, list | tuple | set | frozenset) else [value]
