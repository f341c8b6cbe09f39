"""The options that choose among parked messages, declared once for all four commands."""

import functools
import inspect
import os
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from tidegate.cli.target import Tenant
from tidegate.errors import ConfigError
lazy from tidegate.operations.parked import Filters
lazy from tidegate.operations.times import moment

type Chosen = Filters
"""For signatures that are read at start-up: unlike an annotation, an alias leaves the import for later."""


def _filters(
    ids: Annotated[
        list[str] | None, typer.Option("--id", metavar="ID", help="This one. May be repeated.")
    ] = None,
    reason: Annotated[str | None, typer.Option(metavar="CODE", help="Such as exhausted or invalid.")] = None,
    error: Annotated[str | None, typer.Option(metavar="TEXT", help="The error has this in it.")] = None,
    tenant: Tenant = None,
    key: Annotated[str | None, typer.Option(metavar="K", help="The record key or routing key.")] = None,
    header: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="May be repeated.")] = None,
    contains: Annotated[str | None, typer.Option(metavar="TEXT", help="The body has this in it.")] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Parked at or after this.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Parked at or before this.")] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Only the oldest N that match.")] = None,
) -> Chosen:
    def resolved(text: str | None, option: str) -> datetime | None:
        return None if text is None else datetime.fromtimestamp(moment(text, time.time(), option), UTC)

    pairs = [each.partition("=") for each in header or ()]
    if not all(name and equals for name, equals, _ in pairs):
        raise ConfigError("--header takes NAME=VALUE")
    if len({name for name, _, _ in pairs}) < len(pairs):
        raise ConfigError("--header names one header twice, and a message must pass every filter")
    return {
        "ids": ids or None,
        "reason": reason,
        "error": error,
        "tenant": tenant,
        "key": None if key is None else os.fsencode(key),
        "headers": {name: os.fsencode(value) for name, _, value in pairs},
        "contains": None if contains is None else os.fsencode(contains),
        # Resolved once, so that counting and then acting see the same range.
        "since": resolved(since, "--since"),
        "until": resolved(until, "--until"),
        "limit": limit,
    }


def with_filters(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the filters' options in place of the command's `filters` parameter."""
    options = inspect.signature(_filters).parameters
    name, source, _, *rest = inspect.signature(command).parameters.values()

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def filtered(**given: Any) -> None:
        filters = _filters(**{option: given.pop(option) for option in options})
        command(filters=filters, **given)

    parameters = [name, source, *options.values(), *rest]
    filtered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    filtered.__annotations__ = {each.name: each.annotation for each in parameters}
    return filtered
