"""The `tidegate` command. Each command imports what it needs when it runs, so that help comes at once."""

import sys

import typer

from tidegate.cli.run import run
from tidegate.errors import TidegateError

cli = typer.Typer(
    name="tidegate",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@cli.callback()
def _tidegate() -> None:
    """Run Kafka and RabbitMQ handlers as fast as the systems behind them can bear, and no faster."""


cli.command()(run)


def main() -> None:
    try:
        cli()
    except TidegateError as error:
        sys.exit(f"Error: {error}")
