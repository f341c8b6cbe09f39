"""The app that the fleet and replay benchmarks run, as `tidegate run benchmarks.fleet_app`.

`BENCH` holds its options as JSON. Each call is written to a file of the process's own.
"""

import asyncio
import json
import os
import time
from pathlib import Path

from benchmarks.fleet_stage import CALL, SharedService
from tidegate import App, Context, Park

options = json.loads(os.environ["BENCH"])
folder = Path(options["folder"])
app = App(grace=2)
db = app.dependency("db", rate=options.get("rate"))
service = SharedService(folder, options["slots"], options["seconds"]) if "slots" in options else None
calls = os.open(folder / f"{os.getpid()}.calls", os.O_WRONLY | os.O_CREAT)


@app.handler(options["sources"], uses=db, tenant=options.get("tenant"))
async def handle(body: bytes, ctx: Context) -> None:
    number, sent = body.split()[:2]
    if options.get("park"):
        raise Park(f"no stock of item {int(number) % 10}")
    started = time.monotonic()
    if service is not None:
        await asyncio.sleep(service.finish_time(started) - started)
    os.write(calls, CALL.pack(int(number), float(sent), started, time.monotonic(), ctx.is_replay))
