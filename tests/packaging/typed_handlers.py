"""A user's module, for strict mypy."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import timedelta
from typing import assert_type

from pydantic import BaseModel
from tenacity import retry_if_exception_type, stop_after_attempt, wait_exponential

from tidegate import App, Context, Defer, Level, Message, Overloaded, Retry, Router
from tidegate.asgi import Gate
from tidegate.testing import Harness

app, router = App("memory://", group="typed", grace="5s"), Router()
db = app.dependency("db", rate="10/s", timeout=timedelta(seconds=2))
rich = app.feature("rich", off_at="degraded")
gate = Gate(app, uses=db)
gate.route("/export", priority="optional", cost=lambda scope: len(scope["query_string"]), max_cost=100)
retry = Retry(wait=wait_exponential(), stop=stop_after_attempt(3), retry=retry_if_exception_type(OSError))


class Order(BaseModel):
    id: int


@app.lifespan
async def resources() -> AsyncIterator[None]:
    yield


@app.middleware
async def around(ctx: Context, call_next: Callable[[], Awaitable[object]]) -> None:
    await call_next()


@app.handler("orders", uses=[db], tenant=lambda message: message.header("tenant"), retry=retry, deadline=30)
async def store(order: Order, ctx: Context) -> int:
    assert_type(ctx.message.id, str | None)
    if ctx.level >= Level.SEVERE or not rich.enabled:
        raise Defer(after="1m")
    async with db.call(wait=None):
        return order.id


@router.handler(["audit", re.compile("logs-.*")], batch_size=10, order_by=None)
def archive(messages: list[Message]) -> None:
    with db.call():
        raise Overloaded(retry_after=1)


async def use() -> None:
    async with Harness(app) as harness:
        await harness.send("orders", Order(id=1), headers={"tenant": "acme"})
        assert_type(harness.parked[0].message.body, bytes | None)


async def mistakes(ctx: Context) -> None:
    assert_type(await store(Order(id=1), ctx), int)
    await store("an order", ctx)  # type: ignore[arg-type]
    app.handler("orders", priority="asap")  # type: ignore[arg-type]
    app.handler("orders", tenants="key")  # type: ignore[call-arg]
    await gate.wait("later")  # type: ignore[arg-type]
