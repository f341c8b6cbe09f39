"""Checks what an operator typed against what the app has."""

from collections.abc import Callable, Collection, Sequence

from tidegate.broker import Broker
from tidegate.dependencies.dependency import Dependency
from tidegate.errors import ConfigError
from tidegate.handler import BROKER_ORDER, Handler
from tidegate.schema import suggestion
from tidegate.selectors import as_name
from tidegate.settings import DependencySettings, sections_for
lazy from tidegate.app import App

_LONGEST_NAME = 1000
_WILDCARDS = frozenset("*?+[]{}()|\\")


def handler_of(handlers: Sequence[Handler], source: str) -> Handler:
    """Handlers that share a source agree on its tenants and its order, so the first stands for all."""
    return handlers_of(handlers, source)[0]


def handlers_of(handlers: Sequence[Handler], source: str) -> list[Handler]:
    if found := [handler for handler in handlers if handler.reads(name("source", source))]:
        # A handler's pattern often matches a wildcard too, which would then pass for a topic's name.
        if _WILDCARDS.intersection(source) and not any(source in handler.names for handler in found):
            raise ConfigError(f"{source!r} is a pattern. Name one source that it matches")
        return found
    known = [getattr(each, "pattern", each) for handler in handlers for each in handler.sources]
    raise ConfigError(f"No handler reads {source!r}{suggestion(source, list(map(str, known)))}")


def check_backlog(handlers: Sequence[Handler], source: str, queue: str | None) -> None:
    """A replay drains its queue, so it must not take what other handlers are to get."""
    own = handlers_of(handlers, source)
    for handler in handlers:
        if queue is not None and handler not in own and handler.reads(queue.strip()):
            raise ConfigError(
                f"The queue {queue!r} is a source of {handler.name!r}. "
                f"Replaying it would give its messages to {own[0].name!r}, and remove them"
            )


def dependency_name(given: object, known: Collection[str], where: str = "") -> str:
    """Of a `Dependency` or a name, which must be among those known."""
    found = given.name if isinstance(given, Dependency) else str(given)
    if found not in known:
        start = f"{where}: the" if where else "The"
        raise ConfigError(f"{start} app has no dependency {found!r}{suggestion(found, list(known))}")
    return found


def check_dependency(app: App, name: str, concurrency: int | None) -> None:
    dependency_name(name, [*app.dependencies, *(handler.private_dependency for handler in app.handlers)])
    if concurrency is not None:
        own = _declared(app, name).overlaid(*sections_for(name, app.settings.dependencies))
        if own.adaptive and concurrency > own.max_concurrency:
            raise ConfigError(
                f"The limit of {name!r} is adaptive, and never passes its max_concurrency of "
                f"{own.max_concurrency}. An order can only lower that"
            )


def _declared(app: App, name: str) -> DependencySettings:
    if name in app.dependencies:
        return app.dependencies[name].settings
    handler = next(each for each in app.handlers if each.private_dependency == name)
    # A source's section may replace the handler's own figure, so take the highest that could apply.
    limits = [each.max_concurrency or 0 for each in app.settings.sources.values()]
    most = max([handler.settings.max_concurrency or handler.default_limit, *limits])
    return DependencySettings(max_concurrency=most, adaptive=not handler.uses)


def is_ordered(handler: Handler, broker: Broker) -> bool:
    return broker.keyed if handler.order_by is BROKER_ORDER else handler.order_by is not None


def tenant_of(handler: Handler, tenant: str | None) -> str | None:
    if tenant is not None and handler.tenant is None:
        raise ConfigError(f"The handler {handler.name!r} has no tenant=, so it has no tenants")
    return None if tenant is None else name("tenant", tenant)


def name(what: str, given: object) -> str:
    """An empty one is refused: an unset shell variable must not widen a command."""
    text = (as_name(given) or b"").decode(errors="surrogateescape")
    if not 0 < len(text) <= _LONGEST_NAME or any("\ud800" <= each <= "\udfff" for each in text):
        raise ConfigError(f"{what}: expected 1 to {_LONGEST_NAME} characters of UTF-8 text")
    return text


def read[T](option: str, parse: Callable[[object], T], given: object) -> T:
    try:
        return parse(given)
    except ValueError as error:
        raise ConfigError(f"{option}: {error}") from None
