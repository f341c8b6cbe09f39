"""A bare ASGI application and client, cheap enough for minutes of virtual traffic."""

import asyncio
import json
from contextlib import asynccontextmanager
from typing import NamedTuple


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def outcome(self):
        return json.loads(self.body)["reason"] if self.status == 503 else self.status


def application(work=None, status=200):
    async def serve(scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        if work:
            await work(scope["path"])
        await send({"type": "http.response.start", "status": status, "headers": []})
        await send({"type": "http.response.body", "body": b"ok"})

    return serve


async def request(asgi, target, headers=(), upload=0, **scope):
    method, _, path = target.rpartition(" ")
    pairs = [(name.encode(), value.encode("latin-1")) for name, value in dict(headers).items()]
    sent = []

    async def receive():
        await asyncio.sleep(upload)
        return {"type": "http.request", "body": b""}

    async def send(event):
        sent.append(event)

    await asgi(
        {"type": "http", "method": method or "GET", "path": path, "headers": pairs, **scope}, receive, send
    )
    return Answer(sent[0]["status"], dict(sent[0]["headers"]), b"".join(event["body"] for event in sent[1:]))


async def outcome(*args, **options):
    return (await request(*args, **options)).outcome


@asynccontextmanager
async def traffic(*senders, every=0.05):
    """Calls each sender at a steady rate, however slow the answers are."""
    running = set()
    errors = []

    def ended(task):
        running.discard(task)
        if not task.cancelled() and task.exception():
            errors.append(task.exception())

    async def keep_sending():
        while True:
            for sender in senders:
                running.add(task := asyncio.create_task(sender()))
                task.add_done_callback(ended)
            await asyncio.sleep(every)

    running.add(asyncio.create_task(keep_sending()))
    try:
        yield
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    assert not errors
