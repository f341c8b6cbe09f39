"""Rebuild a search index from the last day of a Kafka topic, while the live workers carry on.

Set TIDEGATE_BROKER. The live worker: tidegate run examples.replay:app
The replay, which the same name resumes: python -m examples.replay NAME
"""

import asyncio
import sys

from pydantic import BaseModel

from tidegate import App, Context

app = App(group="search")
search = app.dependency("search", timeout="5s")


class Product(BaseModel):
    sku: str
    version: int


index: dict[str, Product] = {}


@app.handler("products", uses=search)
async def reindex(product: Product, ctx: Context) -> None:
    # A replay runs beside newer messages of the same key, so an old version must not win.
    known = index.get(product.sku)
    if known is None or known.version <= product.version:
        index[product.sku] = product
    if not ctx.is_replay:
        await app.publish("indexed", product, key=product.sku)


async def main(name: str) -> None:
    report = await app.replay("products", since="24h", name=name, rate="500/s")
    print(f"Replayed {report.handled} of {report.total} messages, and parked {report.parked}")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else "rebuild"))
