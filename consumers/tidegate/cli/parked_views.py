"""Parked messages as text and as JSON."""

import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from tidegate.cli.output import as_json, counted, say
from tidegate.text import inert
lazy from tidegate.broker import Parked
lazy from tidegate.operations.parked import history_of
lazy from tidegate.operations.times import moment_text

NONE = "No parked message matches."
_LISTED = 50
# A table is laid out in memory, so a long listing is printed as several.
_PAGE = 1000
_BODY_SHOWN = 64 << 10

type _Row = tuple[str, str, str, str, str]


async def print_list(found: AsyncGenerator[Parked], limit: int | None) -> None:
    count, most = 0, limit or _LISTED
    page: list[_Row] = []
    async with aclosing(found):
        async for each in found:
            if (count := count + 1) <= most:
                page.append(_row(each))
            if len(page) == _PAGE:
                _print_page(page)
                page.clear()
    _print_page(page)
    if count > most:
        say(f"The oldest {most:,} of {count:,}. --limit shows more, and --by counts them.")
    else:
        say(f"{counted(count, 'parked message')}." if count else NONE)


async def print_json(found: AsyncGenerator[Parked], *, whole: bool) -> int:
    """One array, written as it is read."""
    count = 0
    async with aclosing(found):
        async for each in found:
            print(",\n" if count else "[\n", as_json(_fields(each, whole), indent=None), sep="", end="")
            count += 1
    print("\n]" if count else "[]")
    return count


async def print_whole(found: AsyncGenerator[Parked]) -> int:
    count = 0
    async with aclosing(found):
        async for each in found:
            if count:
                say()
            count += 1
            _print_one(each)
    return count


def _row(parked: Parked) -> _Row:
    history = history_of(parked)
    error = inert(history.error.partition("\n")[0], 120)
    return (
        inert(parked.id),
        moment_text(parked.parked_at),
        inert(history.reason),
        str(history.attempts),
        error,
    )


def _print_page(rows: list[_Row]) -> None:
    """Without Rich, whose layout takes over half a millisecond a row."""
    if rows:
        rows = [("ID", "PARKED", "REASON", "ATTEMPTS", "ERROR"), *rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        line = "{{:{}}}  {{:{}}}  {{:{}}}  {{:>{}}}  {{}}".format(*widths[:-1])
        print("\n".join(line.format(*row).rstrip() for row in rows), flush=True)


def _print_one(parked: Parked) -> None:
    for name, value in _fields(parked, whole=False).items():
        if value not in (None, ""):
            say(f"{name + ':':<12}{moment_text(value) if name in ('parked_at', 'timestamp') else value}")
    for name, value in parked.message.headers:
        say(f"{'header:':<12}{_text(name)}={_text(value)}")
    body = parked.message.body
    say(f"{'body:':<12}{'none (a tombstone)' if body is None else counted(len(body), 'byte')}")
    if body:
        # The margin keeps a body from passing for the command's own output.
        for line in body[:_BODY_SHOWN].decode(errors="backslashreplace").removesuffix("\n").split("\n"):
            say(f"  | {line}")
        if len(body) > _BODY_SHOWN:
            say("  The rest is left out. --json has all of it.")


def _fields(parked: Parked, whole: bool) -> dict[str, Any]:
    message, history = parked.message, history_of(parked)
    fields: dict[str, Any] = {
        "id": parked.id,
        "parked_at": parked.parked_at,
        "reason": history.reason,
        "attempts": history.attempts,
        "error": history.error,
        "source": message.source,
        "message_id": _text(message.id),
        "timestamp": message.timestamp,
        "key": _text(message.key),
    }
    if whole:
        fields["headers"] = [[_text(name), _text(value)] for name, value in message.headers]
        try:
            fields["body"] = None if message.body is None else message.body.decode()
        except UnicodeDecodeError:
            fields["body_base64"] = base64.b64encode(message.body or b"").decode()
    return fields


def _text(value: object) -> str | None:
    if value is None:
        return None
    raw = value if isinstance(value, bytes) else str(value).encode(errors="backslashreplace")
    return raw.decode(errors="backslashreplace")
