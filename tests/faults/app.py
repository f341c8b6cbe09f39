"""The app that the workers run. It reads its plan and its switches from the current folder."""

import asyncio
import json
import os
import time
from pathlib import Path

from tenacity import stop_after_attempt, wait_fixed

from tidegate import App, Context, Defer, Park, Retry

from .ledger import Kind, Ledger
from .script import ALWAYS, Script
from .status import report

PID = os.getpid()
plan = json.loads(Path("plan.json").read_text())
ledger = Ledger(Path())
app = App(**plan["settings"])
backend = app.dependency("backend", **plan["dependency"])


def is_on(switch):
    return os.access(switch, os.F_OK)


def again(serial, script):
    """Whether the script has repeats left. They are counted in a file, across processes."""
    if script.times == ALWAYS:
        return True
    with open(f"count-{serial}", "ab") as file:
        file.write(b".")
        return file.tell() <= script.times


def begin(body, ctx):
    serial, script = Script.decode(body)
    ledger.write(Kind.STARTED, PID, serial, ctx.attempt)
    if script.act == "exit":
        ledger.write(Kind.DISTURBED, PID)
        os._exit(1)
    if script.act == "block" and again(serial, script):
        time.sleep(script.wait)
    return serial, script


def end(serial, script, ctx):
    kind, error = Kind.FINISHED, None
    if is_on("outage"):
        kind, error = Kind.MET_OUTAGE, ConnectionError()
    elif script.act == "fail" and ctx.attempt <= script.times:
        kind, error = Kind.FAILED, ValueError()
    elif script.act == "defer" and again(serial, script):
        kind, error = Kind.DEFERRED, Defer(script.wait)
    elif script.act == "reject":
        kind, error = Kind.REJECTED, Park("as scripted")
    ledger.write(kind, PID, serial, ctx.attempt)
    if error:
        raise error


async def handle(body: bytes, ctx: Context):
    serial, script = begin(body, ctx)
    try:
        if script.takes:
            await asyncio.sleep(script.takes)
        while script.act == "hang" and not is_on("release"):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    except asyncio.CancelledError:
        ledger.write(Kind.CANCELLED, PID, serial, ctx.attempt)
        raise
    end(serial, script, ctx)


def handle_in_thread(body: bytes, ctx: Context):
    serial, script = begin(body, ctx)
    time.sleep(script.takes)
    end(serial, script, ctx)


app.handler(
    plan["source"],
    uses=backend,
    order_by="key" if plan["ordered"] else None,
    tenant="header:tenant" if plan["tenants"] else None,
    retry=Retry(wait=wait_fixed(plan["retry_wait"]), stop=stop_after_attempt(plan["attempts"])),
)(handle_in_thread if os.environ["FAULTS_THREADED"] else handle)

app.signal("pause", lambda: float(is_on("pause")), every=0.05, critical=0.5, stable_for=0.05)


@app.lifespan
async def reporting():
    task = asyncio.create_task(report(app, lambda: is_on("scrape")))
    yield
    task.cancel()
