"""Decoders that are asynchronous without being an `async def` themselves."""

import asyncio
import json
from functools import partial

import pytest

from tidegate import Context
from tidegate.testing import Harness

from .tools import reasons, until


async def decode(body):
    await asyncio.sleep(0.01)
    return json.loads(body)


class Registry:
    def __call__(self, body):
        return asyncio.ensure_future(decode(body))


@pytest.mark.parametrize("decoder", [lambda body: decode(body), partial(lambda b: decode(b)), Registry()])
@pytest.mark.parametrize("kind", ["async", "thread", "batch"])
async def test_what_a_decoder_returns_is_awaited(app, decoder, kind):
    got = []

    async def on_loop(body: int | None):
        got.append(body)

    def in_thread(body: int | None, ctx: Context):
        got.append(body)

    async def batch(bodies: list[int | None]):
        got.extend(bodies)

    function = {"async": on_loop, "thread": in_thread, "batch": batch}[kind]
    app.handler("in", decoder=decoder, batch_size=2 if kind == "batch" else None)(function)
    async with Harness(app) as harness:
        for body in ("1", "not JSON", None, "2"):
            harness.put("in", body, key="k")
        await until(lambda: not harness.pending("in"), 10)
    assert (got, reasons(harness.parked)) == ([1, None, 2], ["invalid"])


@pytest.mark.parametrize("threaded", [False, True])
async def test_a_wrapped_decoder_is_retried_like_an_async_one(app, threaded):
    got, failures = [], [RuntimeError()]

    async def flaky(body):
        if failures:
            raise failures.pop()
        return int(body)

    async def on_loop(body):
        got.append(body)

    app.handler("in", decoder=lambda body: flaky(body))((lambda n: got.append(n)) if threaded else on_loop)
    async with Harness(app) as harness:
        harness.put("in", "1")
        await until(lambda: got, 30)
    assert (got, harness.parked) == ([1], [])


@pytest.mark.parametrize("option", ["order_by", "deadline"])
async def test_a_selector_never_reads_what_was_not_awaited(app, option, caplog):
    @app.handler("in", decoder=lambda body: decode(body), **{option: "body:at"})
    async def handle(body: dict): ...

    async with Harness(app) as harness:
        await harness.send("in", {"at": 1})
    assert (harness.handled, reasons(harness.parked)) == ([], ["invalid"])
    assert "decoder= must be an `async def`" in caplog.text


class Row(dict):
    """Some ORMs' records can be awaited."""

    def __await__(self):
        raise AssertionError


@pytest.mark.parametrize("order_by", [None, "body:id"])
@pytest.mark.parametrize("threaded", [False, True])
async def test_a_decoded_value_that_can_be_awaited_is_only_a_value(app, threaded, order_by):
    got = []

    async def on_loop(body):
        got.append(body)

    register = app.handler("in", decoder=lambda body: Row(json.loads(body)), order_by=order_by)
    register((lambda body: got.append(body)) if threaded else on_loop)
    async with Harness(app) as harness:
        await harness.send("in", {"id": 1})
    assert got == [{"id": 1}]
