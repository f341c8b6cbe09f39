"""From what users publish to what adapters send."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from tidegate.errors import ConfigError
from tidegate.selectors import as_name

Headers = Mapping[str, object] | Sequence[tuple[str, object]]


def encode_body(body: Any) -> bytes | None:
    if body is None or isinstance(body, bytes | bytearray | memoryview):
        return None if body is None else bytes(body)
    try:
        return body.encode() if isinstance(body, str) else to_json(body)
    except PydanticSerializationError, UnicodeError:
        raise ConfigError(f"This {type(body).__name__} cannot be sent as text or JSON: pass bytes") from None


def encode_headers(headers: Headers) -> list[tuple[str, bytes]]:
    """A header whose value is `None` is left out."""
    pairs = headers.items() if isinstance(headers, Mapping) else headers
    return [(name, encoded) for name, value in pairs if (encoded := as_name(value)) is not None]
