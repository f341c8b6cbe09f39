"""The workers' findings about a source, put together into one answer."""

from dataclasses import dataclass

from tidegate.operations.desk import Desk
from tidegate.operations.findings import precedence
from tidegate.operations.wire import Finding, Question
from tidegate.reasons import Reason


@dataclass(frozen=True)
class Explanation:
    reason: str
    text: str
    workers: dict[str, Finding]
    """What each worker that reads the source found. The answer is the most telling of the live ones'."""
    silent: list[str]


async def why(desk: Desk, about: Question) -> Explanation:
    roll = await desk.ask(about=about)
    live = {each.worker: each.finding for each in roll.answers if each.finding and each.replay is None}
    replays = {f"replay {each.replay}": each.finding for each in roll.answers if each.finding and each.replay}
    if live:
        answer = min(live.values(), key=precedence)
    elif roll.silent:
        answer = Finding(reason="no_answer", text="Workers are running but do not answer. Is a loop blocked?")
    else:
        text = f"No worker that reads {about.source!r} answered."
        for order in desk.orders():
            if (
                order.kind == "pause"
                and order.subject == about.source
                and order.tenant in (None, about.tenant)
            ):
                text += f" One that starts will find an order ({Reason.OPERATOR}): {order}."
        answer = Finding(reason="no_worker", text=text)
    return Explanation(answer.reason, answer.text, live | replays, roll.silent)
