"""A `Sink` that records what an adapter tells it."""

import asyncio
import sys

from .waiting import PATIENCE, eventually


class RecordingSink:
    """Holds whatever it is given. `capacity` and `capacity_bytes` count all deliveries, settled or not."""

    def __init__(self, capacity=sys.maxsize, capacity_bytes=sys.maxsize, *, settle=False):
        self.capacity = capacity
        self.capacity_bytes = capacity_bytes
        self.settles = settle
        """Whether to settle each message inside `deliver`."""
        self.on_revoke = None
        """Awaited inside `revoke`, with the assignment that is ending."""
        self.subscription = None
        self.assignment = None
        """The current one, or `None` between epochs."""
        self.assignments = []
        self.revocations = []
        """The `within` of each `revoke`."""
        self.messages = []
        """Every delivery, recalled ones included."""
        self.arrivals = []
        """The loop's time at each of `messages`."""
        self.held = []
        """The deliveries of the current epoch, settled or not."""
        self.recalled = {}
        """The messages delivered from each lane."""
        self.troubles = {}
        """The faults that stand now, with their details."""
        self.lost = 0
        self.breaches = []
        """Calls that the contract forbids. `Rig.subscribe` fails the test if there are any."""
        self._bytes = 0

    def assigned(self, assignment):
        if self.assignment is not None:
            self.breaches.append("assigned before the last assignment was revoked")
        self.assignment = assignment
        self.assignments.append(assignment)
        self.held = []

    def deliver(self, messages, lane=None):
        if self.assignment is None:
            self.breaches.append("delivered outside an assignment")
            return
        self.messages += messages
        self.held += messages
        self.arrivals += [asyncio.get_running_loop().time()] * len(messages)
        self._bytes += sum(message.size for message in messages)
        if lane is not None:
            self.recalled.setdefault(lane, []).extend(messages)
        if self.settles:
            self.settle(*messages)

    async def revoke(self, within):
        self.revocations.append(within)
        if self.on_revoke and self.assignment is not None:
            await self.on_revoke(self.assignment)
        self.assignment = None
        self.held = []

    def room(self):
        return max(self.capacity - len(self.messages), 0)

    def room_bytes(self):
        return max(self.capacity_bytes - self._bytes, 0)

    def trouble(self, reason, detail):
        if detail is None:
            self.troubles.pop(reason, None)
        else:
            self.troubles[reason] = detail

    def vanished(self, count):
        self.lost += count

    @property
    def bodies(self):
        return [message.body for message in self.messages]

    def settle(self, *messages):
        for message in messages:
            self.assignment.settle(message)

    async def until(self, condition, what="the condition", timeout=PATIENCE):
        return await eventually(
            condition, lambda: f"{what} ({len(self.messages)} delivered, trouble: {self.troubles})", timeout
        )

    async def owning(self):
        """Wait for an assignment, and return it."""
        await self.until(lambda: self.assignment is not None, "an assignment")
        return self.assignment

    async def received(self, count, timeout=PATIENCE):
        """Wait for `count` deliveries in all, and return every one so far."""
        await self.until(lambda: len(self.messages) >= count, f"{count} messages", timeout)
        return list(self.messages)

    async def saw(self, body):
        """Wait for a message with this body, and return its latest delivery."""
        await self.until(lambda: body in self.bodies, repr(body))
        return next(message for message in reversed(self.messages) if message.body == body)
