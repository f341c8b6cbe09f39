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
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from tidegate.broker import Assignment
from tidegate.clock import running_clock

_IDLE_EXIT = 30.0
NOT_STARTED = object()
"""The result of a call whose lease ran out while it waited for a thread."""


class Call:
    """One function's way to a thread and back. It may be submitted again once it is done.

    It is one small object, because each that the thread touches has to move between two cores' caches.
    """

    __slots__ = ("argument", "assignment", "began", "context", "done", "error", "function", "result", "took")

    function: Callable[[Any], Any]
    argument: Any
    assignment: Assignment
    context: contextvars.Context
    result: Any
    error: BaseException | None
    began: float
    took: float

    def __init__(self, done: Callable[[Any, BaseException | None, float], None]) -> None:
        self.done = done
        """Called on the loop with the result, the error, and the seconds that the function took."""
        self.result = self.error = None


class Threads:
    """There is no cap here: each call has a permit already."""

    def __init__(self, before_results: Callable[[], None]) -> None:
        self._before_results = before_results
        self._loop = asyncio.get_running_loop()
        clock = running_clock()
        self._now, self._virtual = clock.now, clock.virtual
        self._context = contextvars.copy_context()
        self._calls: deque[Call] = deque()
        self._results: deque[Call] = deque()
        self._summons: SimpleQueue[bool] = SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0
        self._summoned = self._reporting = self._closed = False

    def submit(self, call: Call) -> None:
        self._calls.append(call)
        if self._virtual:
            # A virtual clock keeps to real time while the loop's own executor is busy.
            self._loop.run_in_executor(None, self._serve_one)
        elif not self._summoned:
            self._summon()

    def run(
        self, function: Callable[[Any], Any], argument: Any, assignment: Assignment
    ) -> asyncio.Future[Any]:
        future = self._loop.create_future()
        call = Call(partial(_resolve, future))
        call.function, call.argument, call.context = function, argument, contextvars.copy_context()
        call.assignment = assignment
        self.submit(call)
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
            call = self._calls.popleft()
        except IndexError:
            return False
        if not self._summoned and self._calls and not self._virtual:
            self._summon()
        now = self._now
        call.began = began = now()
        try:
            if began > call.assignment.lease:
                call.result = NOT_STARTED
            else:
                call.result = call.context.run(call.function, call.argument)
        except StopIteration:
            call.error = RuntimeError("the handler raised StopIteration")
        except BaseException as error:
            call.error = error
        call.took = now() - began
        self._results.append(call)
        # An error's traceback holds this frame, and through a cycle would keep the body until a collection.
        del call
        if not self._reporting:
            self._reporting = True
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._report, context=self._context)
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
        self._before_results()
        results = self._results
        try:
            for _ in range(len(results)):
                call = results.popleft()
                result, error = call.result, call.error
                call.argument = call.result = call.error = None
                del call.function, call.context, call.assignment
                call.done(result, error, call.took)
        except BaseException:
            self._loop.call_soon(self._report)
            raise


def _resolve(future: asyncio.Future[Any], result: Any, error: BaseException | None, took: float) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
