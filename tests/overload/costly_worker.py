"""A worker whose level is DEGRADED while the file `busy` exists. It notes what it handles in `handled`."""

import asyncio
import os
from pathlib import Path

from tidegate import App, Message

folder = Path(os.environ["FOLDER"])
app = App()
app.signal("busy", lambda: float((folder / "busy").exists()), every=0.1, degraded=1, stable_for=0.1)


@app.handler(os.environ["SOURCE"], order_by="header:key" if os.environ["ORDERED"] else None, max_cost=1000)
async def handle(message: Message) -> None:
    with open(folder / "handled", "a") as handled:  # noqa: ASYNC230
        print(message.body.decode().strip(), file=handled)


@app.lifespan
async def wait_for_the_signal():
    while (folder / "busy").exists() and not app.level:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    yield
