"""The worker under test. Its dependency has 10 slots, and a message holds one for its own `seconds`."""

import asyncio
import os
import time

from tidegate import App, Context

app = App()
slots = asyncio.Semaphore(10)
ledger = os.open(os.environ["LEDGER"], os.O_WRONLY | os.O_APPEND)
options = {"order_by": "header:account"} if os.environ["ORDERED"] else {}


@app.handler(os.environ["SOURCE"], tenant="header:tenant", **options)
async def handle(body: bytes, ctx: Context) -> None:
    number, sent, seconds = body.split()[:3]
    called = time.time()
    async with slots:
        began = time.time()
        await asyncio.sleep(float(seconds))
    ended = time.time()
    line = f"{ctx.tenant} {int(number)} {float(sent)} {ended - called} {ended - began} {ended}\n"
    os.write(ledger, line.encode())
