"""What each level means: one table, replaceable cell by cell."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from tidegate.overload.levels import Level
from tidegate.schema import Schema, Word

Action = Literal["run", "reduced", "pause"]

REDUCED_SHARE = 0.5
"""How much of a dependency's limit a `reduced` priority may fill."""


class Row(Schema):
    urgent: Word[Action] = "run"
    high: Word[Action] = "run"
    default: Word[Action] = "run"
    background: Word[Action] = "run"
    optional: Word[Action] = "run"
    retries: float = Field(0.2, gt=0, le=1, description="Retries' share of starts, while fresh work waits.")
    urgent_retries: float = Field(0.2, gt=0, le=1, description="The same for `urgent` handlers.")
    costly: Word[Literal["run", "park"]] = Field("run", description="What messages over `max_cost` do.")
    features: bool = Field(True, description="Whether brownout features are on.")
    read_ahead: float = Field(1.0, ge=0, le=1, description="Share of the full read-ahead.")


_TRICKLE = 0.01
_ELEVATED = Row(background="reduced", optional="reduced")
_DEGRADED = Row(
    background="pause",
    optional="pause",
    retries=0.1,
    urgent_retries=0.1,
    costly="park",
    features=False,
    read_ahead=0.5,
)
_SEVERE = _DEGRADED.overlaid(Row(retries=_TRICKLE, read_ahead=0.25))
_CRITICAL = _SEVERE.overlaid(
    Row(urgent="reduced", high="pause", default="pause", urgent_retries=_TRICKLE, read_ahead=0)
)


def policy_table(cells: Mapping[Level, Row]) -> list[Row]:
    """One row for each level, with the given cells in place of the defaults."""
    defaults = (Row(), _ELEVATED, _DEGRADED, _SEVERE, _CRITICAL)
    return [row.overlaid(cells.get(level, Row())) for level, row in zip(Level, defaults, strict=True)]
