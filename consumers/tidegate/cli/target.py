"""The app that an operator's command acts on, and the arguments that name its parts."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any
lazy import logging

import typer
from typer.core import TyperCommand, TyperOption

from tidegate.cli.loading import load_app
from tidegate.errors import ConfigError
lazy from tidegate.app import App


def trimmed(value: str | None) -> str | None:
    """A script with CRLF line ends must not name a tenant that does not exist."""
    return value and value.strip()


SourceName = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A topic or queue that the app reads.", callback=trimmed)
]
Tenant = Annotated[str | None, typer.Option(metavar="T", help="Only this tenant.", callback=trimmed)]


class EachOptionOnce(TyperCommand):
    """The parser keeps the last of a repeated option, so a second filter would widen a purge."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for each in given:
            single = isinstance(each, TyperOption) and not each.multiple and not each.is_flag
            if single and given.count(each) > 1:
                ctx.fail(f"{each.opts[0]} can be given only once.")
        return super().parse_args(ctx, args)


class _Stderr:
    """Whatever `sys.stderr` is at the time, so that a log line goes above a progress bar."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)


def open_app(name: str, config: Path | None, *, remote: bool = True) -> App:
    """`remote` is for commands that act on other processes, or on what those have stored."""
    # What the app's module prints must not end up in JSON.
    with redirect_stdout(sys.stderr):
        app = load_app(name, config)
    url = app.settings.broker
    if remote and url is not None and url.get_secret_value().strip().lower().startswith("memory:"):
        raise ConfigError("A memory:// broker lives inside one process, where no command can reach it")
    logging.basicConfig(format="%(levelname)s: %(message)s", stream=_Stderr())
    return app
