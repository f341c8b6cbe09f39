"""One handler for three topics. Which of them goes first is for operators to say, in a file.

Set TIDEGATE_BROKER, then: tidegate run examples.priorities:app --config examples/priorities.toml
"""

import asyncio

from tidegate import App

app = App(group="mailer")
smtp = app.dependency("smtp", timeout="10s")


@app.handler(["password-resets", "receipts", "newsletters"], uses=smtp)
async def send(address: str) -> None:
    await asyncio.sleep(0.1)  # Your mail server's call goes here.
