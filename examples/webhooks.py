"""Webhook delivery that honours 429. A customer who pushes back holds up nobody else.

Needs httpx. Set TIDEGATE_BROKER, and WEBHOOK_URLS='{"acme": "https://acme.example/hooks"}', then:
tidegate run examples.webhooks:app
"""

import json
import os
from collections.abc import AsyncIterator

import httpx
from tenacity import stop_after_attempt, wait_exponential, wait_random

from tidegate import App, Context, Overloaded, Park, Retry

# Addresses come from your own records. A message that named its own could aim the worker anywhere.
URLS: dict[str | None, str] = json.loads(os.environ["WEBHOOK_URLS"])
FOR_A_DAY = Retry(wait=wait_exponential(max=3600) + wait_random(0, 1), stop=stop_after_attempt(36))

app = App(group="webhooks")
client: httpx.AsyncClient


@app.lifespan
async def http_client() -> AsyncIterator[None]:
    global client
    async with httpx.AsyncClient() as client:
        yield


@app.handler("webhooks", tenant="header:tenant", max_concurrency=100, timeout="10s", retry=FOR_A_DAY)
async def deliver(body: bytes, ctx: Context) -> None:
    if ctx.tenant not in URLS:
        raise Park("the tenant has no webhook")
    headers = {"Content-Type": "application/json"}
    if ctx.message.id:
        headers["Idempotency-Key"] = ctx.message.id
    # Streamed and never read, so a huge answer costs nothing.
    async with client.stream("POST", URLS[ctx.tenant], content=body, headers=headers) as response:
        status = response.status_code
    if status in (429, 503):
        raise Overloaded(response.headers.get("Retry-After"))
    if status == 408 or response.is_server_error:
        raise ConnectionError(f"HTTP {status}")
    if not response.is_success:
        raise Park(f"HTTP {status}")
