"""The `tidegate` command. Each command imports what it needs when it runs, so that help comes at once."""

import errno
import io
import os
import sys

import typer

from tidegate.cli.check import check
from tidegate.cli.demo import demo
from tidegate.cli.orders import level, limit, list_orders, pause, resume
from tidegate.cli.parked import parked
from tidegate.cli.replay import replay
from tidegate.cli.run import run
from tidegate.cli.simulate import simulate
from tidegate.cli.target import EachOptionOnce
from tidegate.cli.top import top
from tidegate.cli.why import why
from tidegate.errors import TidegateError
from tidegate.text import inert

cli = typer.Typer(
    name="tidegate",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@cli.callback()
def _tidegate(context: typer.Context) -> None:
    """Run Kafka and RabbitMQ handlers as fast as the systems behind them can bear, and no faster."""
    # Python's own flush at exit comes too late for a failure to be handled.
    context.call_on_close(sys.stdout.flush)


for command in demo, simulate, run, check, top:
    cli.command()(command)
for strict in why, pause, resume, limit, level:
    cli.command(cls=EachOptionOnce)(strict)
# Under `-X lazy_imports=all`, a function named `orders` would be replaced here by its module.
cli.command("orders")(list_orders)
cli.command(cls=EachOptionOnce)(replay)
cli.add_typer(parked, name="parked")


def main() -> None:
    # A closed stream's descriptor would go to the event loop or a socket. In this order, each gets its own.
    for name in "stdin", "stdout", "stderr":
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+", errors="backslashreplace"))  # noqa: SIM115
    # A message's text must not stop a listing on a terminal that is not UTF-8.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        cli()
    except TidegateError as error:
        sys.exit(f"Error: {inert(str(error))}")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        # Or Python would try again at exit to write what is left in the buffer.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(f"Error: Cannot write {inert(str(error.filename or 'the output'))}: {error.strerror}")
