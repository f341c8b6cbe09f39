"""Runs plain functions in threads, handing work over in bulk.

`concurrent.futures` wakes a thread and the loop once for each call, and joins its threads at exit, so one
stuck handler would keep the process alive.
"""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from tidegate.clock import running_clock

_IDLE_EXIT = 30.0

_Call = tuple[asyncio.Future[Any], contextvars.Context, Callable[[], Any]]


class Threads:
    """There is no cap here: each call has a permit already."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._virtual = running_clock().virtual
        self._calls: deque[_Call] = deque()
        self._results: deque[tuple[asyncio.Future[Any], Any, BaseException | None]] = deque()
        self._summons: SimpleQueue[bool] = SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0
        self._summoned = self._reporting = self._closed = False

    def run(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        if self._virtual:
            # A virtual clock keeps to real time while the loop's own executor is busy.
            return self._loop.run_in_executor(None, contextvars.copy_context().run, function)
        future = self._loop.create_future()
        self._calls.append((future, contextvars.copy_context(), function))
        if not self._summoned:
            self._summon()
        return future

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for _ in range(self._idle):
                self._summons.put(False)

    def _summon(self) -> None:
        """One thread is called at a time. It calls the next, which only gets to run if the first blocks."""
        with self._lock:
            if self._summoned or self._closed:
                return
            self._summoned = True
            if self._idle:
                self._idle -= 1
                self._summons.put(True)
                return
        try:
            threading.Thread(target=self._serve, name="tidegate-handler", daemon=True).start()
        except RuntimeError:
            # The process may have no more threads. Its calls wait for one that is running, or the next try.
            self._summoned = False
            self._loop.call_soon_threadsafe(self._loop.call_later, 0.1, self._summon)

    def _serve(self) -> None:
        while True:
            self._summoned = False
            while self._serve_one():
                pass
            if not self._wait():
                return

    def _serve_one(self) -> bool:
        try:
            future, context, function = self._calls.popleft()
        except IndexError:
            return False
        if self._calls and not self._summoned:
            self._summon()
        try:
            self._results.append((future, context.run(function), None))
        except StopIteration:
            self._results.append((future, None, RuntimeError("the handler raised StopIteration")))
        except BaseException as error:
            self._results.append((future, None, error))
        # An error's traceback holds this frame, and through a cycle would keep the body until a collection.
        del future
        if not self._reporting:
            self._reporting = True
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._report)
        return True

    def _wait(self) -> bool:
        with self._lock:
            if self._closed:
                return False
            self._idle += 1
        try:
            return self._summons.get(timeout=_IDLE_EXIT)
        except Empty:
            with self._lock:
                if self._idle:
                    self._idle -= 1
                    return False
            return self._summons.get()

    def _report(self) -> None:
        self._reporting = False
        while self._results:
            future, result, error = self._results.popleft()
            if future.cancelled():
                continue
            if error is None:
                future.set_result(result)
            else:
                future.set_exception(error)
