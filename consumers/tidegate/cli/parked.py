"""`tidegate parked list`, `show`, `redrive` and `purge`"""

from collections.abc import Callable, Coroutine
from datetime import datetime
from typing import Annotated, Any

import typer

from tidegate.cli import parked_views as views
from tidegate.cli.filters import Chosen, with_filters
from tidegate.cli.loading import AppName, ConfigFile, run_async
from tidegate.cli.output import AsJson, DryRun, Yes, as_json, confirm, console, counted, say, table
from tidegate.cli.progress import INTERRUPTED, interruptibly, progress_bar
from tidegate.cli.target import EachOptionOnce, SourceName, open_app
from tidegate.errors import TidegateError
lazy from tidegate.app import App
lazy from tidegate.operations import naming
lazy from tidegate.operations.resolving import Resolved
lazy from tidegate.operations.times import moment_text
lazy from tidegate.units import per_second

# About 15 MB of them.
_MOST_IDS = 100_000

parked = typer.Typer(help="Look at, redrive or purge parked messages.", no_args_is_help=True)


@parked.command("list", cls=EachOptionOnce)
@with_filters
def list_(
    name: AppName,
    source: SourceName,
    filters: Chosen,
    by: Annotated[str | None, typer.Option(metavar="FIELD", help="Count by reason, error or tenant.")] = None,
    json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """List parked messages, oldest first, without their bodies. Looking changes nothing."""
    app = open_app(name, config)
    if by is not None:
        field: Any = by.strip().lower()
        groups = run_async(app.count_parked(source, by=field, **filters)).most_common()
        if json:
            print(as_json([{field: group, "count": count} for group, count in groups]))
        elif groups:
            rows = [(f"{count:,}", group or "(none)") for group, count in groups]
            console().print(table([">COUNT", field.upper()], rows))
        else:
            say(views.NONE)
    elif json:
        run_async(views.print_json(app.parked(source, **filters), whole=False))
    else:
        run_async(views.print_list(app.parked(source, **filters), filters["limit"]))


@parked.command(cls=EachOptionOnce)
@with_filters
def show(
    name: AppName, source: SourceName, filters: Chosen, json: AsJson = False, config: ConfigFile = None
) -> None:
    """Show the oldest parked message that matches, with its headers and body."""
    if filters["limit"] is None:
        filters["limit"] = len(filters["ids"] or "1")
    found = open_app(name, config).parked(source, **filters)
    if not run_async(views.print_json(found, whole=True) if json else views.print_whole(found)):
        raise TidegateError(views.NONE.rstrip("."))


@parked.command(cls=EachOptionOnce)
@with_filters
def redrive(
    name: AppName,
    source: SourceName,
    filters: Chosen,
    rate: Annotated[
        str | None, typer.Option(metavar="10/s", help="The default is as fast as the workers take them.")
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Give parked messages back to the group, with fresh attempts. Safe to interrupt."""
    app = open_app(name, config)
    if rate is not None:
        naming.read("--rate", per_second, rate)
    limited = filters["limit"] is not None
    count, ordered = run_async(_survey(app, source, filters))
    if count and ordered and not dry_run:
        late = "The handler keeps keys in order, and later messages of their keys may have run already"
        confirm(f"{late}. Redrive {counted(count, 'message')}?", yes)
    _act(
        "redriven",
        count,
        limited,
        dry_run,
        json,
        lambda show: app.redrive(source, rate=rate, on_progress=show, **filters),
    )


@parked.command(cls=EachOptionOnce)
@with_filters
def purge(
    name: AppName,
    source: SourceName,
    filters: Chosen,
    dry_run: DryRun = False,
    yes: Yes = False,
    json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Discard parked messages for good. Asks first."""
    app = open_app(name, config)
    ends = {"since": filters["since"], "until": filters["until"]}
    when = "".join(
        f" {end} {moment_text(at.timestamp())}" for end, at in ends.items() if isinstance(at, datetime)
    )
    limited = filters["limit"] is not None
    count, _ = run_async(_survey(app, source, filters))
    if count and not dry_run:
        confirm(f"Discard {counted(count, 'parked message')} of {source!r}{when} for good?", yes)
    _act("purged", count, limited, dry_run, json, lambda show: app.purge(source, on_progress=show, **filters))


async def _survey(app: App, source: str, filters: Chosen) -> tuple[int, bool]:
    """Counts, and narrows the filters so that nothing which is parked after this is touched."""
    count, latest, ids = 0, 0.0, list[str]()
    handler = naming.handler_of(app.handlers, source)
    async with app.connected() as broker:
        async for each in app.parked(source, **filters):
            count, latest = count + 1, max(latest, each.parked_at)
            if count <= _MOST_IDS:
                ids.append(each.id)
    filters["limit"] = count
    if count <= _MOST_IDS:
        # A time would also let in what a worker with a slower clock parks later.
        filters["ids"] = ids
    else:
        # As a number: a datetime would round it to microseconds, and might leave the latest out.
        filters["until"] = latest
    return count, naming.is_ordered(handler, broker)


def _act(
    done: str,
    total: int,
    limited: bool,
    dry_run: bool,
    json: bool,
    start: Callable[[Callable[[Resolved], None]], Coroutine[Any, Any, int]],
) -> None:
    count, finished = 0, True

    def note(progress: Resolved) -> None:
        nonlocal count
        count = progress.done
        show_progress(count, total, progress.waiting)

    try:
        if total and not dry_run:
            finished = False
            with progress_bar(done.capitalize()) as show_progress:
                show_progress(0, total, "")
                finished = run_async(interruptibly(start(note))) is not None
    finally:
        if json:
            print(as_json({"matched": total, done: count, "finished": finished}))
        elif not total:
            say(views.NONE)
        elif dry_run:
            say(f"{counted(total, 'message')} would be {done}.")
        else:
            # The same --limit again would count from the oldest that is left, and so take more in all.
            rest = f" with --limit {total - count}" if limited else ""
            again = "" if finished or count == total else f" so far. Run it again{rest} to go on"
            say(f"{counted(count, 'message')} {done}{again}.")
    if not finished:
        raise typer.Exit(INTERRUPTED)
