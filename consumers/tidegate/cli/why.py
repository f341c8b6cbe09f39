"""`tidegate why`"""

from collections import defaultdict
from typing import Annotated

import typer

from tidegate.cli.loading import AppName, ConfigFile, run_async
from tidegate.cli.output import AsJson, as_json, say
from tidegate.cli.target import SourceName, Tenant, open_app, trimmed
lazy from tidegate.operations.findings import IDLE


def why(
    name: AppName,
    source: SourceName,
    tenant: Tenant = None,
    key: Annotated[str | None, typer.Option(metavar="K", help="Only this key.", callback=trimmed)] = None,
    json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Say what keeps a source's messages waiting."""
    answer = run_async(open_app(name, config).why(source, tenant=tenant, key=key))
    if json:
        print(as_json(answer))
        return
    say(f"{answer.text} ({answer.reason})")
    others = defaultdict(list)
    for worker, finding in answer.workers.items():
        if finding.reason != answer.reason:
            others[finding.reason].append(worker)
    for reason, workers in others.items():
        say(f"  Unlike that, {', '.join(workers)}: {answer.workers[workers[0]].text} ({reason})")
    if answer.silent:
        say(f"  No answer from {', '.join(answer.silent)}")
    if answer.reason == IDLE:
        say(f"  A message that never ran may be parked: tidegate parked list {name} {source}")
