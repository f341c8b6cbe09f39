"""A registered function, with its signature read and its options checked."""

import asyncio
import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Coroutine, Iterator, MappingView, Sequence
from dataclasses import dataclass
from types import AsyncGeneratorType, GeneratorType
from typing import Any, get_args, get_origin, get_type_hints

from tidegate.annotations import members, unaliased
from tidegate.context import Context
from tidegate.decoding import Decoder, decoding, is_async
from tidegate.dependencies.dependency import Dependency
from tidegate.errors import ConfigError
from tidegate.fields import attribute_path, is_model, json_paths, literal_values
from tidegate.retry import Retry
from tidegate.selectors import Selection, as_name
from tidegate.settings import SourceSettings

_ASYNC_CONCURRENCY = 1000
_THREAD_CONCURRENCY = 100

SourceName = str | re.Pattern[str]
BROKER_ORDER = Selection("default")
"""Order by the record key where the broker has one."""
GENERATORS = GeneratorType, AsyncGeneratorType
UNFINISHED = Coroutine, asyncio.Future
"""What is awaited if a decoder returns it. Any other awaitable, such as an ORM's record, is the value."""


@dataclass(eq=False, kw_only=True)
class Handler:
    function: Callable[..., Any]
    name: str
    sources: Sequence[SourceName]
    settings: SourceSettings
    uses: Sequence[Dependency | str]
    retry: Retry
    decoder: Decoder | None
    tenant: Selection | None
    order_by: Selection | None
    cost: Selection | None
    deadline: Selection | None
    route_by: Selection | None
    when: Sequence[object]

    def __post_init__(self) -> None:
        self.names = [source for source in self.sources if isinstance(source, str)]
        self.patterns = [source for source in self.sources if not isinstance(source, str)]
        self.private_dependency = f"handler:{self.name}"
        self.threaded = not is_async(self.function)
        self.default_limit = _THREAD_CONCURRENCY if self.threaded else _ASYNC_CONCURRENCY
        self.item, self.context_name = _read_signature(self.function, self.decoder is not None)
        if self.settings.batch_size is not None:
            if get_origin(batch := unaliased(self.item)) not in (list, Sequence):
                raise ConfigError("with batch_size=, the first parameter must be annotated list[T]")
            (self.item,) = get_args(batch)
        elif "batch_wait" in self.settings.model_fields_set:
            raise ConfigError("batch_wait= needs batch_size=")
        self.decode = decoding(self.item, self.decoder)
        self.decodes_later = is_async(self.decoder)
        self.selects_decoded = self.decoder is not None or (self.route_by is None and is_model(self.item))
        """Whether selectors see the value that the handler gets. If not, they see the JSON."""
        for selection in (self.tenant, self.order_by, self.cost, self.deadline):
            attribute_path(self.item, selection.path if selection else (), in_json=not self.selects_decoded)
        if self.when and not self.route_by:
            raise ConfigError("when= needs route_by=, which says where to find the value")
        for value in self.when:
            if callable(value) or isinstance(value, re.Pattern | MappingView | Iterator | range):
                raise ConfigError(f"when= takes a value or a list of values, not a {type(value).__name__}")
        if not self.when and self.route_by and self.route_by.path:
            self.when = literal_values(self.item, self.route_by.path)
        self.routes = {as_name(value) for value in self.when}
        """The values of `route_by` that it takes. With none, it takes what no other handler does."""

    def reads(self, source: str) -> bool:
        return source in self.names or any(pattern.fullmatch(source) for pattern in self.patterns)

    def fitted(self, selection: Selection, *, decoded: bool) -> Selection:
        """The selection as this handler's model spells it: in the decoded value, or else in the JSON."""
        if not selection.path:
            return selection
        if decoded:
            return Selection("body", ".".join(attribute_path(self.item, selection.path)))
        return selection._replace(spellings=tuple(json_paths(self.item, selection.path)))


def unrun_generator() -> ConfigError:
    """Only a call shows this, since a decorator may well run the generator that it wraps."""
    return ConfigError("the handler returned a generator, which nothing runs: remove its `yield`")


def _read_signature(function: Callable[..., Any], has_decoder: bool) -> tuple[Any, str | None]:
    """The body's annotation, and the name of the `Context` parameter if there is one."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError("a handler cannot be a generator")
    if not is_async(function) and is_async(inspect.unwrap(function)):
        raise ConfigError("a plain decorator hides this async function; make its wrapper `async def`")
    parameters = list(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values())
    hints = {parameter.name: _annotation(function, parameter) for parameter in parameters}
    if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        raise ConfigError("the first parameter must take the message's body")
    body, *others = parameters
    if body.name in ("self", "cls"):
        raise ConfigError("register a method once it is bound, as in app.handler(SOURCE)(service.method)")
    if unaliased(hints[body.name]) is Context:
        raise ConfigError("the body comes first, and the Context after it")
    if hints[body.name] is body.empty and not has_decoder:
        raise ConfigError(f"annotate {body.name!r} with bytes, str, Message or a type to read from JSON")
    context = None
    for other in others:
        if Context in members(hints[other.name]) and context is None and other.kind != other.POSITIONAL_ONLY:
            context = other.name
        elif other.default is other.empty and other.kind not in (other.VAR_POSITIONAL, other.VAR_KEYWORD):
            raise ConfigError(f"nothing can be passed for {other.name!r}: annotate it Context, or remove it")
    return (Any if hints[body.name] is body.empty else hints[body.name]), context


def _annotation(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Resolved one by one, so that a name imported only for type checking does no harm elsewhere."""
    inner = inspect.unwrap(getattr(function, "func", function))
    names = getattr(inner, "__globals__", None) or vars(inspect.getmodule(inner))
    holder = type("Holder", (), {"__annotations__": {"hint": parameter.annotation}})
    try:
        hint = get_type_hints(holder, names, {}, include_extras=True)["hint"]
        list(members(hint))  # Resolves its aliases.
        return hint
    # An annotation is any expression, and may run a lazy import.
    except Exception as error:
        if parameter.default is not parameter.empty:
            return parameter.empty
        raise ConfigError(f"the annotation of {parameter.name!r} cannot be resolved: {error}") from None
