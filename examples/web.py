"""A FastAPI service whose consumer yields to its requests.

Needs fastapi and uvicorn. Set TIDEGATE_BROKER, then: uvicorn examples.web:api
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Response
from pydantic import BaseModel

from tidegate import App
from tidegate.asgi import Gate
from tidegate.telemetry.health import why_not_ready

app = App(group="shop")
db = app.dependency("db", max_concurrency=20, timeout="2s")

gate = Gate(app, uses=db)
gate.route("POST /orders", priority="urgent")
gate.route("/reports/*", priority="background")


class Order(BaseModel):
    sku: str
    count: int


sold: dict[str, int] = {}


@app.handler("orders", priority="background", uses=db)
async def tally(order: Order) -> None:
    await asyncio.sleep(0.01)  # Your query goes here.
    sold[order.sku] = sold.get(order.sku, 0) + order.count


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[None]:
    async with app.running():
        yield


api = FastAPI(lifespan=lifespan)
api.add_middleware(gate.middleware)


@api.post("/orders", status_code=202)
async def place(order: Order) -> None:
    async with db.call():
        await asyncio.sleep(0.01)
    await app.publish("orders", order, key=order.sku)


@api.get("/reports/sales")
async def sales() -> dict[str, int]:
    async with db.call():
        await asyncio.sleep(0.05)
    return sold


@api.get("/readyz")
async def ready() -> Response:
    trouble = why_not_ready(app.engine)
    return Response(trouble or "ok", status_code=503 if trouble else 200)
