"""`tidegate check`"""

from typing import Annotated

import typer

from tidegate.cli.loading import AppName, ConfigFile, run_async
from tidegate.cli.output import AsJson, as_json, counted, say
from tidegate.cli.target import open_app
from tidegate.errors import TidegateError


def check(
    name: AppName,
    strict: Annotated[
        bool, typer.Option("--strict", help="Also fail on what the app would create at start-up.")
    ] = False,
    json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Check the app, its settings, the connection and the topics or queues. Creates nothing."""
    app = open_app(name, config, remote=False)
    checkup = run_async(app.examine())
    if json:
        sources = [
            vars(source) | {"destinations": [each._asdict() for each in source.destinations]}
            for source in checkup.sources
        ]
        to_create = [each._asdict() for each in checkup.to_create]
        print(as_json(vars(checkup) | {"sources": sources, "to_create": to_create}))
    else:
        say(f"The settings are valid, and the broker answers. The group is {app.settings.group!r}.")
        for source in checkup.sources:
            handlers = ", ".join(f"{handler} ({priority})" for handler, priority in source.handlers.items())
            say(f"{source.name}: {'ordered by key' if source.ordered else 'unordered'}, read by {handlers}")
        for pattern in checkup.unmatched:
            say(f"No source matches the pattern {pattern!r} yet.")
        if checkup.to_create:
            say()
            say("To create. A worker does so at start-up, if the broker lets it:")
        for destination in checkup.to_create:
            say(f"  {destination.name}: {destination.needs}")
        for problem in checkup.problems:
            say()
            say(problem)
    if faults := len(checkup.problems) + (len(checkup.to_create) if strict else 0):
        raise TidegateError(f"{counted(faults, 'problem')} to fix")
    if not json:
        say("Ready to run.")
