"""`tidegate top`"""

import sys
from typing import Annotated
lazy import asyncio

import typer
lazy from rich.live import Live
lazy from rich.text import Text

from tidegate.cli.loading import AppName, ConfigFile, run_async
from tidegate.cli.output import AsJson, as_json, console
from tidegate.cli.progress import interruptibly
from tidegate.cli.target import open_app
from tidegate.errors import BrokerError
from tidegate.text import inert
lazy from tidegate.app import App
lazy from tidegate.cli.views import fleet_view
lazy from tidegate.operations.desk import Desk

_EVERY = 1.0


def top(
    name: AppName,
    once: Annotated[
        bool, typer.Option("--once", help="Print one view, as when there is no terminal.")
    ] = False,
    json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Watch the group's workers, levels, sources, limits and heaviest tenants."""
    app = open_app(name, config)
    if once or json or not sys.stdout.isatty():
        run_async(_print(app, json))
    else:
        run_async(interruptibly(_watch(app)))


async def _print(app: App, json: bool) -> None:
    async with app.connected() as broker, Desk.open(broker) as desk:
        roll = await desk.ask(status=True)
        if roll.answers:
            # A worker's rates count from the last time that it was asked.
            await asyncio.sleep(_EVERY)
            roll = await desk.ask(status=True)
    if json:
        workers = [
            each.model_dump(mode="json", include={"worker", "replay", "status"}) for each in roll.answers
        ]
        print(as_json({"workers": workers, "silent": roll.silent, "orders": desk.orders()}))
    else:
        console().print(fleet_view(app.settings.group or "", roll, desk.orders()))


async def _watch(app: App) -> None:
    async with app.connected() as broker, Desk.open(broker) as desk:
        with Live(Text("Asking the workers"), console=console(), screen=True, auto_refresh=False) as live:
            while True:
                live.refresh()
                try:
                    roll = await desk.ask(status=True)
                    live.update(fleet_view(app.settings.group or "", roll, desk.orders()), refresh=True)
                except BrokerError as error:
                    live.update(Text(inert(f"{error}. Trying again"), "red"), refresh=True)
                await asyncio.sleep(_EVERY)
