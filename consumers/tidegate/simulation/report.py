"""A result as one page that needs no other file."""

from html import escape

from tidegate.simulation.plots import backlog_plots, dependency_plots, svg
from tidegate.simulation.results import Result
from tidegate.simulation.summary import LEGEND, Table, tables
from tidegate.text import inert

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #111; background: #fff; max-width: 900px;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin: 2rem 0 0 }
.table { overflow-x: auto; margin: 1.2rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .25rem 1.4rem .25rem 0; text-align: left; border-bottom: 1px solid #e5e7eb }
.number { text-align: right }
.note { color: #555; font-size: 13px }
"""


def page(title: str, description: str, result: Result) -> str:
    title, description = escape(inert(title)), escape(inert(description))
    sections = {f"Dependency {name}": dependency_plots(one) for name, one in result.dependencies.items()}
    sections["Backlog"] = backlog_plots(result)
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>Tidegate simulation: {title}</title><style>{_STYLE}</style>",
            f"<h1>{title}</h1><p>{description}</p>",
            *map(_table, tables(result)),
            f'<p class="note">{escape(" ".join(LEGEND))}</p>',
            *(f"<h2>{escape(heading)}</h2>{svg(plots)}" for heading, plots in sections.items()),
            "</html>\n",
        ]
    )


def _table(table: Table) -> str:
    kinds = [' class="number"' if heading.startswith(">") else "" for heading in table.headings]

    def row(tag: str, cells: list[str]) -> str:
        pairs = zip(kinds, cells, strict=True)
        return "<tr>" + "".join(f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in pairs) + "</tr>"

    head = row("th", [heading.lstrip(">") for heading in table.headings])
    return (
        f'<div class="table"><table>{head}{"".join(row("td", cells) for cells in table.rows)}</table></div>'
    )
