"""Ending a command that has run handlers, which may have left a task or a thread stuck."""

import atexit
import os
import sys
import threading
from collections.abc import Coroutine
from contextlib import ExitStack
from typing import Any
lazy import asyncio
lazy import logging

import typer

from tidegate.cli.loading import run_async
from tidegate.errors import TasksCancelled, TidegateError, describe

# Seconds that tasks and threads get to end once the app has stopped. Their messages are given back already.
_LINGER = 3.0


def run_to_exit(work: Coroutine[Any, Any, None]) -> None:
    """This may end the process instead of returning, so `work` must be all that is left of the command."""

    async def main() -> None:
        try:
            await work
        finally:
            # Closing the loop waits for every task, and for every call in `asyncio.to_thread`.
            failure = sys.exception()
            overdue = threading.Timer(_LINGER, _exit_now, [failure])
            closed.callback(overdue.cancel)
            try:
                overdue.start()
            except RuntimeError:  # Stuck calls may have taken the last thread that the process can have.
                _exit_now(failure)

    with ExitStack() as closed:
        try:
            run_async(main())
        except asyncio.CancelledError:
            raise TasksCancelled from None


def _exit_now(failure: BaseException | None) -> None:
    """Do what an ordinary exit does, such as flushing logs and traces, but join no thread."""
    code = failure.exit_code if isinstance(failure, typer.Exit) else int(failure is not None)
    try:
        log = logging.getLogger("tidegate")
        log.warning("Exiting, though a task or a call in `asyncio.to_thread` has not ended")
        if failure is not None and not isinstance(failure, typer.Exit):
            log.error(
                "The worker failed: %s", failure if isinstance(failure, TidegateError) else describe(failure)
            )
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
