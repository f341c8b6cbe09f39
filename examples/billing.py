"""A multi-tenant billing worker. Set TIDEGATE_BROKER, then: tidegate run examples.billing:app"""

import asyncio

from pydantic import BaseModel

from tidegate import App, Park

app = App(group="billing")
psp = app.dependency("psp", max_concurrency=64, rate="200/s", timeout="2s")


class Charge(BaseModel):
    account: str
    cents: int


@app.handler("payments", priority="urgent", uses=psp, tenant="header:tenant", order_by="body:account")
async def charge(body: Charge) -> None:
    if body.cents <= 0:
        raise Park("the amount is not positive")
    await asyncio.sleep(0.02)  # Your payment provider's call goes here.
    await app.publish("emails", body, key=body.account)


@app.handler("emails", priority="background")
async def send_receipt(body: Charge) -> None:
    await asyncio.sleep(0.05)  # Your mail server's call goes here.
