"""Messages that tell the handler what to do, and the traffic made of them."""

import json
from typing import Literal, NamedTuple

ALWAYS = 10**9
FLOOD = "flood"
"""The tenant whose backlog the others must not wait for."""
SECRET = "s3cret"
"""In every body and key, and so never in a log."""


class Script(NamedTuple):
    key: str | None = None
    tenant: str | None = None
    takes: float = 0.0
    act: Literal["", "fail", "defer", "reject", "hang", "block", "exit"] = ""
    """To hang is to wait for the switch `release`. To block is `time.sleep`, even on the event loop."""
    times: int = 1
    """How often it fails, defers or blocks before it succeeds."""
    wait: float = 0.0
    """Seconds that it defers or blocks."""
    size: int = 0
    timestamp: float | None = None

    def encode(self, serial):
        return json.dumps([serial, SECRET, *self]).encode().ljust(self.size)

    @classmethod
    def decode(cls, body):
        serial, _, *fields = json.loads(body)
        return serial, cls(*fields)

    def parked_as(self, attempts):
        """The reason to park it for, or `None` if it must never be parked."""
        if self.act == "fail" and self.times >= attempts:
            return "exhausted"
        return {"reject": "rejected", "exit": "crash"}.get(self.act)


def keyed(count, keys=100, **fields):
    return [Script(key=f"k{number % keys}", **fields) for number in range(count)]


def mixed(random, count, *, keys=500, takes=0.002):
    """Ordinary traffic of five tenants. One message in 200 fails once, and a few defer or must be parked."""
    odd = [{"act": "fail"}] * 10 + [{"act": "defer", "wait": 1.2}] * 2
    odd += [{"act": "reject"}, {"act": "fail", "times": ALWAYS}]
    scripts = []
    for _ in range(count):
        key, dice = random.randrange(keys), random.randrange(2000)
        scripts.append(Script(f"k{key}", f"t{key % 5}", takes, **(odd[dice] if dice < len(odd) else {})))
    return scripts


def flood(random, count, *, keys=500, takes=0.05):
    return [Script(f"f{random.randrange(keys)}", FLOOD, takes) for _ in range(count)]
