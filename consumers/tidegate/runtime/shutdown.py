"""Stopping on request, or on a signal."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    contextmanager,
    suppress,
)

from tidegate.errors import TasksCancelled

log = logging.getLogger("tidegate")

_SIGNALS = signal.SIGTERM, signal.SIGINT
_catching = False


def _set_catching(catching: bool) -> None:
    global _catching
    _catching = catching


def _let_child_be_terminated() -> None:
    """A forked child inherits the loop's handler but not the loop, so it would ignore SIGTERM."""
    if _catching:
        _set_catching(False)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_let_child_be_terminated)


@contextmanager
def on_first_signal(act: Callable[[], object]) -> Iterator[None]:
    """The first SIGTERM or SIGINT calls `act`, and a second one ends the process."""
    loop = asyncio.get_running_loop()

    def on_signal() -> None:
        for number in _SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)
        act()

    with ExitStack() as stack:
        # Only the main thread, on Unix, can catch signals.
        with suppress(NotImplementedError, RuntimeError, ValueError):
            for number in _SIGNALS:
                before = signal.getsignal(number)
                loop.add_signal_handler(number, on_signal)
                stack.callback(signal.signal, number, before)
                stack.callback(loop.remove_signal_handler, number)
            _set_catching(True)
            stack.callback(_set_catching, False)
        yield


def stopped_by_signals(stop: asyncio.Event, grace: float) -> AbstractContextManager[None]:
    def begin() -> None:
        log.info("Stopping: running handlers have %g s to finish", grace)
        stop.set()

    return on_first_signal(begin)


async def run_until(stop: asyncio.Event, running: AbstractAsyncContextManager[None]) -> None:
    """Stay inside `running` until `stop` is set. If that happens during start-up, cancel the start-up."""
    started = False
    async with AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(None) as starting:
                watch = asyncio.create_task(stop.wait())
                stack.callback(watch.cancel)
                watch.add_done_callback(lambda _: None if started else starting.reschedule(0))
                try:
                    await stack.enter_async_context(running)
                finally:
                    started = True
        except TimeoutError:
            if not starting.expired():
                raise
        await asyncio.wait([watch])
        if watch.cancelled():
            raise TasksCancelled
