"""`tidegate pause`, `resume`, `limit`, `level` and `orders`"""

from typing import Annotated

import typer

from tidegate.cli.loading import AppName, ConfigFile, run_async
from tidegate.cli.output import AsJson, as_json, counted, say
from tidegate.cli.target import SourceName, Tenant, open_app, trimmed
from tidegate.errors import ConfigError, TidegateError
lazy from tidegate.operations.desk import Receipt

For = Annotated[
    str | None,
    typer.Option("--for", metavar="30m", help="End by itself after this long. Otherwise it stands."),
]


def pause(
    name: AppName,
    source: SourceName,
    tenant: Tenant = None,
    duration: For = None,
    json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Stop starting a source's messages, or one tenant's, in every worker."""
    _report(run_async(open_app(name, config).pause(source, tenant=tenant, duration=duration)), json)


def resume(
    name: AppName, source: SourceName, tenant: Tenant = None, json: AsJson = False, config: ConfigFile = None
) -> None:
    """Lift a pause."""
    _report(run_async(open_app(name, config).resume(source, tenant=tenant)), json)


def limit(
    name: AppName,
    dependency: Annotated[
        str, typer.Argument(metavar="DEPENDENCY", help="Its name, or handler:NAME.", callback=trimmed)
    ],
    rate: Annotated[str | None, typer.Option(metavar="10/s", help="Calls for the whole group.")] = None,
    concurrency: Annotated[
        int | None, typer.Option(metavar="N", help="Calls at once in each worker.")
    ] = None,
    duration: For = None,
    clear: Annotated[bool, typer.Option("--clear", help="Go back to the app's own settings.")] = False,
    json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Change a dependency's rate or concurrency in every worker."""
    if clear and (rate, concurrency, duration) != (None, None, None):
        raise ConfigError("--clear takes no --rate, --concurrency or --for")
    app = open_app(name, config)
    if clear:
        _report(run_async(app.unlimit(dependency)), json)
    else:
        _report(run_async(app.limit(dependency, rate=rate, concurrency=concurrency, duration=duration)), json)


def level(
    name: AppName,
    held: Annotated[
        str, typer.Argument(metavar="LEVEL", help="elevated, degraded, severe, critical or auto.")
    ],
    duration: For = None,
    json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Hold every worker at an overload level or above."""
    _report(run_async(open_app(name, config).hold_level(held, duration=duration)), json)  # type: ignore[arg-type]


def list_orders(name: AppName, json: AsJson = False, config: ConfigFile = None) -> None:
    """List the pauses, limits and levels in force."""
    standing = run_async(open_app(name, config).orders())
    if json:
        print(as_json(standing))
        return
    for line in [*map(str, standing)] or ["No order stands."]:
        say(line)


def _report(receipt: Receipt, json: bool) -> None:
    if json:
        print(as_json(receipt))
    else:
        for order in receipt.given:
            say(f"Ordered: {order}")
        for order in receipt.lifted:
            say(f"Lifted: {order}")
        if not receipt.given and not receipt.lifted:
            say("There was no such order to lift.")
        if receipt.obeyed:
            say(f"{counted(len(receipt.obeyed), 'worker')} obeyed: {', '.join(receipt.obeyed)}")
        elif not receipt.unconfirmed:
            say("No worker answered. One that starts reads the orders before its first message.")
        for order in receipt.standing:
            if order not in receipt.given:
                say(f"Still standing: {order}")
    if receipt.unconfirmed:
        raise TidegateError(
            f"{counted(len(receipt.unconfirmed), 'worker')} did not confirm within 2 s: "
            f"{', '.join(receipt.unconfirmed)}. The change is stored, and applies as soon as they hear it"
        )
