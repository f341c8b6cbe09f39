"""From what users publish to what adapters send."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from tidegate.errors import ConfigError
from tidegate.selectors import as_name

Headers = Mapping[str, object] | Sequence[tuple[str, object]]

# AMQP's limit. It holds on every broker, so that what passes a test in memory can be sent anywhere.
_LONGEST_NAME = 255


def encode_body(body: Any) -> bytes | None:
    if body is None or isinstance(body, (bytes, bytearray, memoryview)):
        return None if body is None else bytes(body)
    try:
        return body.encode() if isinstance(body, str) else to_json(body)
    except (PydanticSerializationError, UnicodeError) as error:
        # Only a type's name is taken from the error, whose text may quote the body.
        kind, unknown = type(body).__name__, re.search(r"unknown type: <class '([^']+)'>$", str(error))
        if unknown and unknown[1].rpartition(".")[2] != kind:
            raise ConfigError(f"This {kind} holds a {unknown[1]}, which cannot be sent as JSON") from None
        raise ConfigError(f"This {kind} cannot be sent as text or JSON: pass bytes") from None


def encode_headers(headers: Headers) -> list[tuple[str, bytes]]:
    """A header whose value is `None` is left out."""
    pairs = headers.items() if isinstance(headers, Mapping) else headers
    return [(_checked(name), encoded) for name, value in pairs if (encoded := as_name(value)) is not None]


def _checked(name: object) -> str:
    if not isinstance(name, str):
        raise ConfigError(f"A header's name must be text, not {type(name).__name__}")
    if not name:
        raise ConfigError("A header's name is empty")
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        raise ConfigError(f"The header name {name[:40]!r} has a lone surrogate, so it is not UTF-8") from None
    if size > _LONGEST_NAME:
        raise ConfigError(f"The header name {name[:40]!r}... has {size} bytes: use at most {_LONGEST_NAME}")
    return name
