"""The seven guarantees. Each check looks at a stage that has ended, and yields what is wrong."""

import bisect
import itertools
import re
import statistics
from collections import Counter

from tidegate import Reason

from .ledger import Kind
from .script import FLOOD, SECRET

# A source holds its read-ahead, and twice as much again that was recalled from lanes.
_BUFFERS = 3
# Far above what a worker needs beside its buffer: this catches a leak, and is no target.
_LEAK = 200 << 20
# With a smaller backlog ahead, the read-ahead alone could pass for fairness.
_DEEP = 1000
_COUNTED = re.compile(r"' (deferred|parked|dropped) (\d+) \((\w+)\)")


class Broken(AssertionError):
    def __init__(self, findings):
        self.findings = findings
        """By guarantee."""
        super().__init__("\n".join(f"{name}: {line}" for name, lines in findings.items() for line in lines))


def check(stage):
    findings = {name: list(itertools.islice(find(stage), 5)) for name, find in GUARANTEES.items()}
    if any(findings.values()):
        raise Broken({name: lines for name, lines in findings.items() if lines})


def nothing_lost(stage):
    if missing := stage.outstanding():
        examples = [(serial, stage.scripts[serial]) for serial in missing[:3]]
        yield f"{len(missing)} messages were neither handled nor parked, such as {examples}"
    if stage.backlog < len(stage.left_waiting):
        yield f"{len(stage.left_waiting)} messages should still wait on the broker, and {stage.backlog} do"
    for serial, message in stage.parked.items():
        if message.body != stage.scripts[serial].encode(serial):
            yield f"message {serial} was parked with other bytes"


def key_order(stage):
    if not stage.plan.ordered:
        return
    account, previous = stage.account, {}
    for serial, script in enumerate(stage.scripts):
        if script.key is None or serial not in account.first_start:
            continue
        before = previous.get(key := (script.tenant, script.key))
        if before is not None and account.first_start[serial] < account.first_finish.get(before, 1e99):
            yield f"message {serial} of {key} started before {before} had finished"
        if serial not in stage.parked:
            previous[key] = serial
    for later, earlier in account.overlaps:
        yield f"{later} overlaps {earlier} of the same key"


def bounded(stage):
    largest = max(script.size for script in stage.scripts) + 200
    for worker in stage.workers:
        status = worker.status
        if status.most_held > _BUFFERS * stage.settings.buffer_messages:
            yield f"worker {worker.pid} held {status.most_held} messages"
        # Lanes may take half as much again.
        if status.most_bytes > 1.5 * stage.settings.buffer_bytes + largest * (1 + status.most_lanes):
            yield f"worker {worker.pid} held {status.most_bytes} bytes"
        if status.most_rss - status.first_rss > _LEAK + stage.settings.buffer_bytes:
            yield f"worker {worker.pid} grew from {status.first_rss >> 20} to {status.most_rss >> 20} MiB"


def flood_waits(stage):
    """For each message sent behind a deep flood, the share of that backlog which was handled before it.

    First in, first out gives 1. This counts messages, so a slow machine does not change it much.
    """
    finishes, ahead, shares = stage.account.first_finish, 0, []
    floods = sorted(when for serial, when in finishes.items() if stage.scripts[serial].tenant == FLOOD)
    for serial, script in enumerate(stage.scripts):
        if script.tenant == FLOOD:
            ahead += 1
        elif serial in finishes and ahead - (gone := bisect.bisect(floods, stage.sent_at[serial])) >= _DEEP:
            shares.append(max(0, bisect.bisect(floods, finishes[serial]) - gone) / (ahead - gone))
    return shares


def fair(stage):
    if (shares := flood_waits(stage)) and (share := statistics.median(shares)) > 0.9:
        yield f"the other tenants' median message waited for {share:.0%} of the flood ahead of it"


def no_false_blame(stage):
    for serial, message in stage.parked.items():
        if stage.scripts[serial].parked_as(stage.plan.attempts) is None:
            yield f"message {serial} was parked: {message.history}"
    for start, excess in stage.account.overcharged:
        if excess > stage.account.unproven[start.serial]:
            yield f"{start} was charged {excess} attempts that were not its own failures"


def recovers(stage):
    yield from stage.stalls
    for worker in stage.workers:
        if not worker.ending:
            yield f"worker {worker.pid} exited by itself, with {worker.exit_code}"
        if "Traceback" in worker.output():
            yield f"worker {worker.pid} logged a traceback"
    if stage.unsettled and not stage.left_waiting:
        yield f"{stage.unsettled} messages were left unsettled"


def explains(stage):
    for serial, message in stage.parked.items():
        due = stage.scripts[serial].parked_as(stage.plan.attempts)
        if message.history.reason not in ([due] if due else list(Reason)):
            yield f"message {serial} was parked as {message.history.reason!r}"
    for worker in stage.workers:
        log, outcomes = worker.output(), stage.account.outcomes[worker.pid]
        if SECRET in log or "guest:guest" in log:
            yield f"worker {worker.pid} logged a body, a key or a password"
        if worker.status.negative:
            yield f"worker {worker.pid} had metrics below 0: {worker.status.negative}"
        if outcomes[Kind.MET_OUTAGE] >= 200 and "Breaker of 'backend' opened" not in log:
            yield f"worker {worker.pid} did not report the outage"
        # Counts are logged now and then, and the last ones at a clean exit.
        if worker.exit_code == 0:
            logged = Counter()
            for _, count, reason in _COUNTED.findall(log):
                logged[reason] += int(count)
            if logged["requested"] != outcomes[Kind.DEFERRED] and worker not in stage.disturbed:
                yield f"worker {worker.pid} deferred {outcomes[Kind.DEFERRED]} and logged {logged}"
            if outcomes[Kind.FAILED] > 3 and not logged.keys() & {"error", "outage", "exhausted"}:
                yield f"worker {worker.pid} had {outcomes[Kind.FAILED]} failures and logged {logged}"


GUARANTEES = {
    "Nothing lost": nothing_lost,
    "Key order": key_order,
    "Bounded": bounded,
    "Fair": fair,
    "No false blame": no_false_blame,
    "Recovers": recovers,
    "Explains": explains,
}
