"""What happens, and when. Every consumer in the demo gets exactly this."""

from typing import NamedTuple

from tidegate.simulation.scenario import Model

LENGTH = 30.0
SLOTS, CALL_TIME = 16, 0.04
"""The database does 400 calls a second."""
SLOW_FROM, SLOW_UNTIL, SLOWDOWN = 9.0, 16.0, 8
"""Meanwhile it does 50, which is still enough for the quiet tenants."""
TIMEOUT = 1.0

REPORTS = 3000
FLOOD_AT, FLOOD = 3.0, 2500
NOISY = "noisy"
QUIET_TENANTS, QUIET_RATE = 20, 20
# The last payment comes early enough for any consumer that has caught up to finish it.
_QUIET_UNTIL = LENGTH - 1

CHAPTERS = (
    (0.0, f"A backlog of {REPORTS:,} reports waits, while {QUIET_TENANTS} quiet tenants send payments."),
    (FLOOD_AT, f"A noisy tenant dumps {FLOOD:,} payments into the same topic."),
    (SLOW_FROM, f"The database becomes {SLOWDOWN} times slower."),
    (SLOW_UNTIL, "The database recovers. Nobody tells the consumers."),
)


class Work(NamedTuple):
    number: int
    at: float
    source: str
    tenant: str

    @property
    def kind(self) -> str:
        return "reports" if self.source == "reports" else NOISY if self.tenant == NOISY else "quiet"


def arrivals() -> list[Work]:
    """In order of time. Each one's `number` is its index."""
    quiet = range(int(_QUIET_UNTIL * QUIET_RATE))
    planned = [(0.0, "reports", "")] * REPORTS + [(FLOOD_AT, "payments", NOISY)] * FLOOD
    planned += [(n / QUIET_RATE, "payments", f"tenant-{n % QUIET_TENANTS}") for n in quiet]
    return [Work(number, *one) for number, one in enumerate(sorted(planned))]


def database(at: float) -> Model:
    slowdown = SLOWDOWN if SLOW_FROM <= at < SLOW_UNTIL else 1
    return Model(workers=SLOTS, service=CALL_TIME * slowdown, spread=0.2)


def chapter(at: float) -> str:
    return [text for start, text in CHAPTERS if start <= at][-1]
