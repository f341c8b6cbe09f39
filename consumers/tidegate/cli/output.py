"""What the commands print. Whatever came from a message or the broker stays text."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
lazy from pydantic_core import to_jsonable_python
lazy from rich.console import Console
lazy from rich.table import Table
lazy from rich.text import Text

from tidegate.errors import TidegateError
from tidegate.text import inert

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Count, and change nothing.")]


def say(text: str = "", *, aside: bool = False) -> None:
    """`aside` goes to stderr, so that it stays out of a pipe."""
    print(inert(text), file=sys.stderr if aside else sys.stdout, flush=True)


def as_json(value: Any, indent: int | None = 2) -> str:
    """All ASCII, so that it is safe on a terminal too."""
    return json.dumps(to_jsonable_python(value, inf_nan_mode="null"), indent=indent)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def console(*, stderr: bool = False) -> Console:
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    # Nothing is cut or wrapped to fit a pipe.
    width = None if terminal else 1000
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A heading that begins with `>` has its column aligned right. A cell may be `(text, style)`."""
    grid = Table(box=None, pad_edge=False)
    for heading in headings:
        right = heading.startswith(">")
        grid.add_column(heading.lstrip(">"), justify="right" if right else "left", overflow="fold")
    for row in rows:
        cells = (cell if isinstance(cell, tuple) else (cell, "") for cell in row)
        grid.add_row(*(Text(inert(str(text)), style) for text, style in cells))
    return grid


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise TidegateError(f"There is no terminal to ask on, so add --yes: {question}")
    if not typer.confirm(inert(question), err=True):
        raise TidegateError("Nothing was changed")
