"""`tidegate run`"""

import atexit
import os
import sys
import threading
from typing import Annotated
lazy import logging

import typer

from tidegate.cli.loading import AppName, ConfigFile, load_app, log_to_stderr, run_async
from tidegate.errors import TidegateError, describe

# Seconds that tasks and threads get to end once the app has stopped. Their messages are given back already.
_LINGER = 3.0


def run(
    name: AppName,
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve /metrics, /healthz and /readyz here.")
    ] = None,
    config: ConfigFile = None,
    log_level: Annotated[str, typer.Option(help="debug, info, warning or error.")] = "info",
) -> None:
    """Consume until SIGTERM or Ctrl-C, and then drain."""
    app = load_app(name, config, metrics=metrics)
    log_to_stderr(log_level)
    failure: BaseException | None = None
    # Closing the loop waits for every task, and for every call in `asyncio.to_thread`.
    overdue = threading.Timer(_LINGER, lambda: _exit_now(failure))

    async def main() -> None:
        nonlocal failure
        try:
            await app.run()
        finally:
            failure = sys.exception()
            overdue.start()

    try:
        run_async(main())
    finally:
        overdue.cancel()


def _exit_now(failure: BaseException | None) -> None:
    """Do what an ordinary exit does, such as flushing logs and traces, but join no thread."""
    try:
        log = logging.getLogger("tidegate")
        log.warning("Exiting, though a task or a call in `asyncio.to_thread` has not ended")
        if failure is not None:
            log.error(
                "The worker failed: %s", failure if isinstance(failure, TidegateError) else describe(failure)
            )
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0 if failure is None else 1)
