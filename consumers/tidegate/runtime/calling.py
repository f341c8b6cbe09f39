"""Builds the function that decodes a job and calls its handler, through any middleware."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tidegate.context import Context
from tidegate.dependencies.dependency import RUNNER
from tidegate.errors import ConfigError
from tidegate.handler import GENERATORS, UNFINISHED, Handler, unrun_generator
from tidegate.message import Message
from tidegate.outcomes import Invalid
from tidegate.runtime.runner import Runner
from tidegate.runtime.settlement import Settlement
from tidegate.runtime.threads import NOT_STARTED, Threads
from tidegate.scheduling.batches import Batch
from tidegate.scheduling.job import UNDECODED, Job
from tidegate.scheduling.route import Bind

Middleware = Callable[[Context, Callable[[], Awaitable[Any]]], Awaitable[Any]]
_Invoke = Callable[[Any, Job], Awaitable[Any]]


def caller(
    handler: Handler,
    middleware: Sequence[Middleware],
    threads: Threads,
    settlement: Settlement,
    *,
    batched: bool,
) -> Callable[[Job], Awaitable[Any]]:
    invoke = _invoker(handler, threads, wrapped=bool(middleware))
    for outer in reversed(middleware):
        invoke = _wrapped(outer, invoke)
    decode = handler.decode
    body_of = _decoding_into(lambda body: body, decode)

    def call(job: Job) -> Awaitable[Any]:
        return invoke(body_of(job), job)

    def call_with_decoder(job: Job) -> Awaitable[Any]:
        body = body_of(job)
        # A lambda or a wrapper may only have made the coroutine that does the decoding.
        return call_later(body, job) if isinstance(body, UNFINISHED) else invoke(body, job)

    async def call_later(decoding: Awaitable[Any], job: Job) -> None:
        await invoke(await _decoded(decoding), job)

    async def call_batch(batch: Job) -> None:
        assert isinstance(batch, Batch)
        bodies: dict[Job, Any] = {}
        invalid: dict[Job, Invalid] = {}
        for job in batch.members:
            try:
                body = body_of(job)
                later = handler.decoder and isinstance(body, UNFINISHED)
                bodies[job] = await _decoded(body) if later else body
            except Invalid as error:
                invalid[job] = error
        if not invalid:
            await invoke(list(bodies.values()), batch)
            return
        for job in batch.leave_out(invalid):
            settlement.failed(job, invalid[job])
        batch.route.unfinished += batch.size - len(batch.members)
        if members := batch.members:
            batch.message, batch.tenant = members[0].message, members[0].tenant
            await invoke([bodies[job] for job in members], batch)

    if batched or handler.decoder:
        return call_batch if batched else call_with_decoder
    if middleware or handler.threaded or handler.context_name:
        return call
    return _decoding_into(handler.function, decode)


def binder(handler: Handler, middleware: Sequence[Middleware], *, batched: bool) -> Bind | None:
    """For a plain `def` with nothing to await around it: what decodes a job for its thread."""
    if not handler.threaded or middleware or batched or handler.decodes_later:
        return None
    function, name = handler.function, handler.context_name
    bind = _decoding_into(lambda body: (function, body), handler.decode)
    direct = (lambda job: (partial(function, **{name: Context(job)}), bind(job)[1])) if name else bind

    def unless_awaitable(job: Job) -> tuple[Callable[[Any], Any], Any]:
        bound = direct(job)
        if not isinstance(bound[1], UNFINISHED):
            return bound
        # The thread only makes the coroutine of the whole call, which its runner then awaits.
        job.body = bound[1]
        return job.route.call, job

    return unless_awaitable if handler.decoder else direct


def stamping(bind: Bind) -> Bind:
    def stamp_and_bind(job: Job) -> tuple[Callable[[Any], Any], Any]:
        runner = RUNNER.get()
        assert isinstance(runner, Runner)
        runner.stamp()
        return bind(job)

    return stamp_and_bind


def _decoding_into(function: Callable[[Any], Any], decode: Callable[[Message], Any]) -> Callable[[Job], Any]:
    def call(job: Job) -> Any:
        body = job.body
        if body is UNDECODED:
            try:
                body = decode(job.message)
            except OSError:
                raise
            except Exception as error:
                raise Invalid from error
        else:
            # The handler may change it, so a retry gets a new one.
            job.body = UNDECODED
        return function(body)

    return call


async def _decoded(decoding: Awaitable[Any]) -> Any:
    try:
        return await decoding
    except ValueError as error:
        # Anything else may be the schema registry's fault, so it is retried like the handler's errors.
        raise Invalid from error


def _invoker(handler: Handler, threads: Threads, *, wrapped: bool) -> _Invoke:
    function, name = handler.function, handler.context_name

    def call(body: Any, job: Job) -> Any:
        return function(body, **{name: Context(job)}) if name else function(body)

    async def in_thread(runner: Runner, body: Any, job: Job) -> Any:
        running = threads.run(partial(call, job=job), body, job.holding.assignment)
        runner.in_thread = True
        try:
            return await (asyncio.shield(running) if wrapped else running)
        except asyncio.CancelledError:
            # A middleware's timeout cannot stop the thread either, so it too must keep the key.
            while not (running.done() or runner.given_back):
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([running])
            raise
        finally:
            runner.in_thread = False
            running.cancel()  # Or asyncio would log an error that nobody read, with its text.
            del running

    async def call_plain(body: Any, job: Job) -> None:
        runner = RUNNER.get()
        assert isinstance(runner, Runner)
        while (result := await in_thread(runner, body, job)) is NOT_STARTED:
            await runner.wait_for_lease(job)
        # A lambda or a wrapper may only have made the coroutine that does the work.
        if result is not None:
            if isinstance(result, GENERATORS):
                raise unrun_generator()
            if inspect.isawaitable(result):
                await result

    return call_plain if handler.threaded else call


def _wrapped(middleware: Middleware, inner: _Invoke) -> _Invoke:
    async def call(body: Any, job: Job) -> None:
        made: list[Any] = []

        def call_next() -> Awaitable[Any]:
            made.append(next_step := inner(body, job))
            return next_step

        await middleware(Context(job), call_next)
        for step in made:
            if inspect.iscoroutine(step) and inspect.getcoroutinestate(step) == inspect.CORO_CREATED:
                step.close()
                raise ConfigError("a middleware called call_next() without awaiting it")

    return call
