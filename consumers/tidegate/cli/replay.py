"""`tidegate replay`"""

import shlex
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from tidegate.cli.exiting import run_to_exit
from tidegate.cli.loading import AppName, ConfigFile, run_async
from tidegate.cli.output import AsJson, DryRun, Yes, as_json, confirm, counted, say
from tidegate.cli.progress import INTERRUPTED, interruptibly, progress_bar
from tidegate.cli.target import SourceName, open_app
from tidegate.text import span_text
lazy from tidegate.operations import naming
lazy from tidegate.operations.replay import ReplayReport
lazy from tidegate.operations.replay_plan import ReplayPlan
lazy from tidegate.operations.times import moment_text, offsets_text
lazy from tidegate.settings import Settings
lazy from tidegate.units import per_second


def replay(
    app_name: AppName,
    source: SourceName,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as 2026-03-01T09:30Z, yesterday or 2h.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="The default is now.")] = None,
    offsets: Annotated[
        list[str] | None, typer.Option(metavar="P:A-B", help="A partition's offsets, both ends included.")
    ] = None,
    queue: Annotated[
        str | None, typer.Option(metavar="NAME", help="On RabbitMQ, the backlog queue or stream to read.")
    ] = None,
    rate: Annotated[
        str | None, typer.Option(metavar="10/s", help="The default is whatever live work leaves spare.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Begin under this name, or resume it.")
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    json: AsJson = False,
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve the replay's own /metrics here.")
    ] = None,
    config: ConfigFile = None,
) -> None:
    """Run a source's handlers over past messages, yielding to the live workers."""
    app = open_app(app_name, config)
    Settings.check({"metrics": metrics}, "--metrics")
    app.check()
    if rate is not None:
        naming.read("--rate", per_second, rate)

    async def survey() -> tuple[ReplayPlan, bool]:
        handler = naming.handler_of(app.handlers, source)
        async with app.connected() as broker:
            plan = await app.plan_replay(
                source, since=since, until=until, offsets=offsets or None, queue=queue, name=name
            )
            return plan, naming.is_ordered(handler, broker)

    plan, ordered = run_async(survey())
    say(_described(plan), aside=json)
    if dry_run or plan.complete or not (plan.total or plan.resumed):
        if json:
            print(as_json(_planned(plan)))
        return
    if ordered:
        confirm("The handler keeps keys in order, and a replay runs beside their newer messages. Go on?", yes)
    again = [app_name, source, "--name", plan.range.name, *(["--config", str(config)] if config else [])]
    say(f"If it stops, resume it with: tidegate replay {shlex.join(again)}", aside=True)

    async def play() -> None:
        latest: ReplayReport | None = None
        with progress_bar("Replayed") as show:

            def note(report: ReplayReport) -> None:
                nonlocal latest
                latest = report
                show(report.total - report.remaining, report.total, report.waiting)

            finished = await interruptibly(app.replay(plan, rate=rate, metrics=metrics, on_progress=note))
        if latest is not None:
            if json:
                print(as_json(latest), file=out, flush=True)
            else:
                say(_summary(latest))
        if finished is None:
            raise typer.Exit(INTERRUPTED)

    out = sys.stdout
    with redirect_stdout(sys.stderr if json else out):
        run_to_exit(play())


def _described(plan: ReplayPlan) -> str:
    span = plan.range
    if plan.complete:
        return f"The replay {span.name!r} is complete already. To run a range again, choose another name."
    parts = [
        span.queue and f"from {span.queue!r}",
        span.since is not None and f"since {moment_text(span.since)}",
        span.until is not None and f"until {moment_text(span.until)}",
        span.offsets and f"offsets {offsets_text(span.offsets)}",
    ]
    where = ", ".join(part for part in parts if isinstance(part, str) and part) or "all that the broker keeps"
    what = f"Resuming the replay {span.name!r} of" if plan.resumed else "Replay of"
    return f"{what} {plan.source!r}, {where}: {counted(plan.total, 'message')}."


def _planned(plan: ReplayPlan) -> dict[str, object]:
    span = plan.range
    return {
        "source": plan.source,
        "queue": span.queue,
        "since": span.since,
        "until": span.until,
        "offsets": offsets_text(span.offsets) or None,
        "total": plan.total,
        "resumed": plan.resumed,
        "complete": plan.complete or not plan.total,
    }


def _summary(report: ReplayReport) -> str:
    state = "is complete" if report.complete else f"stopped with about {report.remaining:,} left"
    counts = {"deferred": report.deferred, "parked": report.parked, "dropped": report.dropped}
    others = "".join(f", {count:,} {name}" for name, count in counts.items() if count)
    took = span_text(report.seconds)
    return f"The replay {report.name!r} {state}: {report.handled:,} handled{others}, in {took}."
