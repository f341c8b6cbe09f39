"""`tidegate run`"""

from typing import Annotated

import typer

from tidegate.cli.exiting import run_to_exit
from tidegate.cli.loading import AppName, ConfigFile, load_app, log_to_stderr


def run(
    name: AppName,
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve /metrics, /healthz and /readyz here.")
    ] = None,
    config: ConfigFile = None,
    log_level: Annotated[
        str | None, typer.Option(help="debug, info (the default), warning or error.")
    ] = None,
) -> None:
    """Consume until SIGTERM or Ctrl-C, and then drain."""
    app = load_app(name, config, metrics=metrics)
    log_to_stderr(log_level)
    run_to_exit(app.run())
