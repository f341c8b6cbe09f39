"""From a handler's annotation to the function that decodes its messages."""

import inspect
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from types import NoneType
from typing import Any

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter

from tidegate.annotations import members, unaliased
from tidegate.errors import ConfigError
from tidegate.message import Message

Decoder = Callable[[bytes], Any]
"""A user's own decoding of a body. It may return an awaitable."""

_BOM = b"\xef\xbb\xbf"


def is_async(function: object) -> bool:
    while isinstance(function, partial):
        function = function.func
    call = getattr(type(function), "__call__", None)  # noqa: B004
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call)


def decoding(annotation: Any, decoder: Decoder | None) -> Callable[[Message], Any]:
    """The result is awaitable if `decoder` is asynchronous."""
    if decoder is not None and not callable(decoder):
        raise ConfigError("decoder= takes a function from bytes to the value, such as json.loads")
    allowed = set(members(annotation))
    nullable = NoneType in allowed or Any in allowed
    allowed.discard(NoneType)
    if allowed == {Message}:
        if decoder:
            raise ConfigError("decoder= has no use when the handler takes a Message")
        return lambda message: message
    if not decoder and unaliased(annotation) in (bytes, bytes | None):
        return attrgetter("body") if nullable else _bytes
    parse = decoder or (_raw(annotation, allowed) if allowed in ({bytes}, {str}) else _json(annotation))

    def decode(message: Message) -> Any:
        body = message.body
        return parse(body) if body is not None else None if nullable else _bytes(message)

    async def decode_later(message: Message) -> Any:
        return decode(message) if message.body is None else await decode(message)

    return decode_later if is_async(decoder) else decode


def _bytes(message: Message) -> bytes:
    body = message.body
    if body is None:
        raise ValueError("the message has no body; annotate the parameter `T | None` to take tombstones")
    return body


def _raw(annotation: Any, allowed: set[Any]) -> Decoder:
    """Text, or bytes with constraints."""
    validate = TypeAdapter(annotation).validator.validate_python
    return validate if bytes in allowed else lambda body: validate(body.decode("utf-8-sig"))


def _json(annotation: Any) -> Decoder:
    try:
        adapter = TypeAdapter(annotation)
        adapter.rebuild()
        validate = adapter.validator.validate_json
    except PydanticUndefinedAnnotation as error:
        raise ConfigError(
            f"the body's type names {error.name!r}, which is not defined. "
            "Define or import it before the handler, and not only for type checkers"
        ) from None
    except PydanticUserError:
        raise ConfigError(
            f"{getattr(annotation, '__name__', annotation)} cannot be read from JSON. Use bytes, str, "
            "Message or a type that pydantic validates, or pass decoder="
        ) from None
    return lambda body: validate(body.removeprefix(_BOM))


any_json = _json(Any)
