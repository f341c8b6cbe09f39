"""Selectors: how a message's tenant, key, route, cost and deadline are found."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import Enum
from itertools import repeat
from types import CoroutineType
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from tidegate.decoding import is_async
from tidegate.errors import ConfigError
from tidegate.fields import is_index
from tidegate.message import Message
from tidegate.units import DurationLike, seconds

Selector = str | Callable[[Message], object]
Reader = Callable[[Message, Any], Any]
"""Takes the message and its parsed body, which is only there for selectors that have a `path`."""

_DATETIME = TypeAdapter(datetime)
# The app's own context would round, and so give different numbers one name.
_EXACT = Context(prec=MAX_PREC, Emin=MIN_EMIN, Emax=MAX_EMAX)


class Selection(NamedTuple):
    kind: str
    target: Any = None
    spellings: tuple[tuple[str, ...], ...] = ()
    """Where a body's field may be, if not at `path`. The first that has a value counts."""

    @property
    def path(self) -> tuple[str, ...]:
        return tuple(self.target.split(".")) if self.kind == "body" else ()


def parse_selector(option: str, selector: object, other_forms: str = "") -> Selection:
    if is_async(selector):
        raise ConfigError(f"{option}= cannot be asynchronous")
    if callable(selector):
        return Selection("function", selector)
    kind, _, target = (part.strip() for part in str(selector).partition(":"))
    kind = kind.lower()
    if kind == "body" and (dotted := re.sub(r"\[(-?\d+)]", r".\1", target)) != target:
        raise ConfigError(f"{option}= takes an index after a dot: write 'body:{dotted.lstrip('.')}'")
    if (kind == "key" and not target) or (kind in ("header", "body") and target):
        return Selection(kind, target)
    raise ConfigError(
        f"{option}= takes {other_forms}'key', 'header:NAME', 'body:FIELD' or a function, not {selector!r}"
    )


def parse_deadline(deadline: Selector | DurationLike) -> Selection:
    with suppress(ValueError):
        if age := seconds(deadline):
            return Selection("age", age)
    return parse_selector("deadline", deadline, "a duration above zero, ")


def reader(selection: Selection) -> Reader:
    """Finds the value as it is. One that is absent is `None`."""
    target = selection.target
    match selection.kind:
        case "key":
            return lambda message, _: message.key
        case "header":
            return lambda message, _: message.header(target)
        case "body":
            follow, where = _finding(selection)
            return lambda _, body: follow(body, where)
        case "age":
            return lambda message, _: None if message.timestamp is None else message.timestamp + target
    return lambda message, _: target(message)


def name_reader(selection: Selection, *, route: bool = False) -> Callable[[Message, Any], bytes | None]:
    """Finds a name as bytes, so that `7`, `"7"` and `b"7"` are the same tenant, key or route."""
    # A route such as the version 2.0 is compared with `when=` as it is written.
    name = as_name if route else _as_key
    if selection.path:
        follow, where = _finding(selection)
        return lambda _, body: name(follow(body, where))
    read = reader(selection)
    return lambda message, body: name(read(message, body))


def names(messages: Sequence[Message], selection: Selection | None) -> Iterable[bytes | None]:
    """The same for a whole delivery, by key or by header. This is the hot path, so it makes few calls."""
    if selection is None:
        return repeat(None)
    if selection.kind == "key":
        return [message.key for message in messages]
    header, found = selection.target, []
    for message in messages:
        last = None
        for name, value in message.headers:
            if name == header:
                last = value
        found.append(last if type(last) is bytes else _as_key(last))
    return found


def as_name(value: object) -> bytes | None:
    if type(value) is str:
        return value.encode(errors="surrogatepass")
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, bytearray):
        return bytes(value)
    return as_name(value.value if isinstance(value, Enum) else f"{value}")


def as_text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")


def as_time(value: object) -> float:
    """Seconds since 1970, from a datetime, ISO text, or Unix seconds or milliseconds. No zone means UTC."""
    moment = _DATETIME.validate_python(value)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _as_key(value: object) -> bytes | None:
    """`as_name`, except that 7.0 is 7 and 7.50 is 7.5: producers differ in how they write a number."""
    if type(value) is str:
        return value.encode(errors="surrogatepass")
    if type(value) is int:
        return b"%d" % value
    if value is None or type(value) is bytes:
        return value
    if type(value) is CoroutineType:
        value.close()
        raise ConfigError("a selector cannot be asynchronous")
    # `float` comes first because it makes a huge exponent infinite, which `int` would spell out.
    if isinstance(value, (float, Decimal)) and float(value).is_integer() and value == int(value):
        value = int(value)
    elif isinstance(value, Decimal):
        value = value.normalize(_EXACT)
    return as_name(value)


def _finding(selection: Selection) -> tuple[Callable[[Any, Any], Any], Any]:
    paths = selection.spellings or (selection.path,)
    return (_follow, paths[0]) if len(paths) == 1 else (_follow_any, paths)


def _follow_any(body: Any, paths: Sequence[tuple[str, ...]]) -> Any:
    for path in paths:
        if (value := _follow(body, path)) is not None:
            return value
    return None


def _follow(value: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        if type(value) is dict and (name in value or not is_index(name)):
            value = value.get(name)
        elif not hasattr(value, "__getitem__"):
            value = getattr(value, name, None)
        elif isinstance(value, Mapping):
            value = value.get(int(name) if is_index(name) and name not in value else name)
        elif is_index(name) and isinstance(value, Sequence) and not isinstance(value, (str, bytes)):
            value = value[int(name)] if -len(value) <= int(name) < len(value) else None
        else:
            value = None if isinstance(value, (str, list)) else getattr(value, name, None)
    return value
