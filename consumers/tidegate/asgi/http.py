"""Reading an ASGI request, and refusing one. Everything read here is the client's word, and may be junk."""

import json
import math
import sys
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from tidegate.reasons import Reason
from tidegate.units import seconds

Scope = MutableMapping[str, Any]
Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]
Application = Callable[[Scope, Receive, Send], Awaitable[None]]

RETRY = "retry"
"""The one reason for refusing a request that never applies to a message."""

DETAILS: dict[str, str] = {
    Reason.LEVEL: "The service is overloaded, and is putting other requests first.",
    RETRY: "The service is overloaded, and is taking few retries.",
    Reason.COSTLY: "The service is overloaded, and is not taking requests this large.",
    Reason.EXPIRED: "The request would not finish before its deadline.",
    Reason.REFUSED: "Something that the request needs has no room for it.",
    Reason.OVERLOADED: "Something that the request needs is overloaded.",
}
# Enough for any 64-bit number, and far below the length at which `int` refuses its text.
_LONGEST_NUMBER = 20


def segments(path: str) -> list[str]:
    return [segment for segment in path.split("/") if segment]


def own_root(application: Application) -> str:
    """The prefix that FastAPI puts in the scope once it has a request. Quart's `root_path` is a folder."""
    fastapi = sys.modules.get("fastapi")
    return application.root_path if fastapi and isinstance(application, fastapi.FastAPI) else ""


def route_segments(scope: Scope, own_root: str) -> list[str]:
    """The path as the application's routes spell it, without the prefix that it is served under."""
    path, root = segments(scope["path"]), segments(own_root or scope.get("root_path", ""))
    return path[len(root) :] if path[: len(root)] == root else path


def header(scope: Scope, name: bytes) -> bytes | None:
    return next((value.strip() for found, value in scope["headers"] if found.lower() == name), None)


def whole_number(value: bytes | None) -> int | None:
    return int(value) if value and value.isdigit() and len(value) <= _LONGEST_NUMBER else None


def time_left(scope: Scope, name: bytes) -> float:
    """Seconds, from a header that holds a duration. A name that ends in `-ms` gives its unit."""
    if (value := header(scope, name)) is None:
        return math.inf
    try:
        return seconds(value.decode("latin-1") + ("ms" if name.endswith(b"-ms") else ""))
    except ValueError:
        return math.inf


def body_size(scope: Scope) -> float:
    """Infinite for a body of unknown size, or leaving out Content-Length would get any body in."""
    length = header(scope, b"content-length")
    if header(scope, b"transfer-encoding") is not None:
        return math.inf
    if length is None:
        # HTTP/2 and later can carry a body with neither header.
        may_have_body = scope["method"] not in ("GET", "HEAD", "OPTIONS")
        return math.inf if may_have_body and not scope.get("http_version", "1.1").startswith("1") else 0
    size = whole_number(length)
    return math.inf if size is None else size


async def send_problem(send: Send, reason: str, retry_after: int) -> None:
    """A 503 with the problem details of RFC 9457. It names nothing inside the service."""
    problem = {"type": "about:blank", "title": "Service Unavailable", "status": 503}
    body = json.dumps(problem | {"detail": DETAILS[reason], "reason": reason}).encode()
    headers = [
        (b"content-type", b"application/problem+json"),
        (b"content-length", b"%d" % len(body)),
        (b"retry-after", b"%d" % retry_after),
        (b"cache-control", b"no-store"),
    ]
    await send({"type": "http.response.start", "status": 503, "headers": headers})
    await send({"type": "http.response.body", "body": body})
