"""`tidegate simulate`"""

from pathlib import Path
from typing import Annotated

import typer
lazy from rich.progress import Progress

from tidegate.cli.loading import ConfigFile
from tidegate.cli.output import AsJson, as_json, console, say, table
from tidegate.errors import TidegateError
lazy from tidegate.simulation import run
lazy from tidegate.simulation.report import page
lazy from tidegate.simulation.scenario import built_in, load_scenario
lazy from tidegate.simulation.summary import LEGEND, as_data, tables


def simulate(
    name: Annotated[
        str | None,
        typer.Argument(metavar="SCENARIO", help="A built-in name or a TOML file. Leave it out for a list."),
    ] = None,
    config: ConfigFile = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same run.")] = 0,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page of plots.")] = None,
    json: AsJson = False,
) -> None:
    """Rehearse overload: the real engine against a modelled dependency, on a virtual clock."""
    if name is None:
        listing = {each: load_scenario(each).description for each in built_in()}
        if json:
            print(as_json(listing))
        else:
            console().print(table(["Scenario", "What happens"], listing.items()))
        return
    scenario = load_scenario(name)
    if report is not None and not report.parent.is_dir():
        raise TidegateError(f"Cannot write {report}: there is no folder {report.parent}")
    aside = console(stderr=True)
    with Progress(console=aside, transient=True, disable=not aside.is_terminal) as progress:
        task = progress.add_task("Simulating", total=scenario.duration)
        result = run.simulate(scenario, config, seed, lambda: progress.advance(task))
    if result.ignored:
        say(f"Ignored, since the scenario has no such name: {', '.join(result.ignored)}", aside=True)
    if json:
        print(as_json({"scenario": name, "seed": seed} | as_data(result)))
    else:
        say(f"{name}: {scenario.description}" if scenario.description else name)
        for headings, rows in tables(result):
            say()
            console().print(table(headings, rows))
        for line in ("", *LEGEND):
            say(line)
    if report is not None:
        try:
            report.write_text(page(f"{name}, seed {seed}", scenario.description, result), encoding="utf-8")
        except OSError as error:
            raise TidegateError(f"Cannot write {report}: {error.strerror}") from None
        say(f"Wrote {report}", aside=True)
