"""Membership of a consumer group, for all of a process's sources."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiokafka.protocol.group import JoinGroupRequest, LeaveGroupRequest, SyncGroupRequest

from tidegate.stalls import LONGEST_WAIT, Stalls
from tidegate_kafka import assignor, protocol
from tidegate_kafka.assignor import Claim
from tidegate_kafka.cluster import Cluster
from tidegate_kafka.protocol import HeartbeatRequest, KafkaError
from tidegate_kafka.tasks import Tasks, log, wait

# The rest of a timeout allows for clocks that run apart, and for the time that a start takes.
_LEASE_SHARE = 0.8
# Sources that are added or closed together then cause one rebalance.
_GATHER = 0.02
# Two processes with one static id take turns, slowly enough for the fault to be seen.
_FENCED_SESSIONS = 6
_LEAVE_TIMEOUT = 1.0
_NO_GENERATION = -1


@dataclass(eq=False)
class Seat:
    """One source's place in the group."""

    topics: list[str]
    changed: Callable[[], None]
    renewed: Callable[[], None]
    size: int = 0
    """How many partitions the source has, or 0 while it cannot be read."""
    granted: frozenset[int] = frozenset()
    held: frozenset[int] = frozenset()
    """Partitions in use. They are given to nobody else, granted or not."""


class Group:
    def __init__(self, cluster: Cluster, name: str, instance: str | None) -> None:
        self.name = name
        self.seats: dict[str, Seat] = {}
        self.member = ""
        self.generation = _NO_GENERATION
        self.term = 0
        """Counts evictions. What was owned in an earlier term must not be committed."""
        self.lease = -math.inf
        self.fault: str | None = None
        self._cluster = cluster
        self._options = cluster.options
        self._instance = instance
        self._channel = f"join of {name}"
        self._claimed: assignor.Shares = {}
        self._sizes: dict[str, int] = {}
        self._must_join = False
        self._joining = False
        self._stable_at = -math.inf
        self._banned_until = -math.inf
        # A new cluster takes a moment to have a coordinator at all.
        self._quiet_until = time.monotonic() + self._options.session_timeout
        self._session = self._options.session_timeout
        """What the broker is asked for. The lease keeps to the options, which are never longer."""
        # Halved, since a stall begins some time after the last heartbeat.
        self._stalls = Stalls(min(self._session, self._options.rebalance_timeout) / 2)
        self._serials = itertools.count(time.time_ns())
        self._wake = asyncio.Event()
        self._tasks = Tasks()
        self._tasks.repeat(self._keep_joined)
        self._tasks.repeat(self._heartbeat)

    def review(self) -> None:
        """A seat has changed."""
        self._wake.set()

    async def close(self) -> None:
        self._stalls.close()
        await self._tasks.stop()
        self._cluster.release(self._channel)
        member, self.member = self.member, ""
        self._lose()
        # A static member keeps its partitions for a session, so that a restart moves nothing.
        if member and self._instance is None:
            with contextlib.suppress(KafkaError, TimeoutError):
                async with asyncio.timeout(_LEAVE_TIMEOUT):
                    request = LeaveGroupRequest(self.name, member)
                    await self._cluster.ask_coordinator(self.name, "heartbeat", request)

    def _wanted_sizes(self) -> dict[str, int]:
        return {source: seat.size for source, seat in self.seats.items() if seat.size}

    def _owned(self) -> assignor.Shares:
        return {source: sorted(seat.granted | seat.held) for source, seat in self.seats.items()}

    def _outdated(self) -> bool:
        owned = self._owned()
        released = any(
            set(claimed).difference(owned.get(name, ())) for name, claimed in self._claimed.items()
        )
        return self._must_join or released or self._sizes != self._wanted_sizes()

    async def _keep_joined(self) -> None:
        while not self._outdated():
            await wait(self._wake)
        await asyncio.sleep(max(0 if self._must_join else _GATHER, self._banned_until - time.monotonic()))
        self._must_join = self._joining = True
        try:
            await self._join()
        except KafkaError as error:
            if not self._understood(error):
                raise
        finally:
            self._joining = False

    async def _join(self) -> None:
        claim = Claim(
            sizes=self._wanted_sizes(),
            owned=self._owned(),
            generation=self.generation,
            serial=next(self._serials),
        )
        metadata = claim.encode([topic for seat in self.seats.values() for topic in seat.topics])
        timeouts = round(self._session * 1000), round(self._rebalance_timeout() * 1000)
        protocols = [(assignor.PROTOCOL, metadata)]
        joined = await self._ask(
            JoinGroupRequest(self.name, *timeouts, self.member, self._instance, "consumer", protocols)
        )
        if joined.error_code == protocol.MEMBER_ID_REQUIRED:
            self.member = joined.member_id
            return
        if joined.error_code == protocol.SESSION_REFUSED and self._session > self._options.session_timeout:
            log.warning(
                "Kafka refuses a session of %.0f s: see its group.max.session.timeout.ms", self._session
            )
            self._session = self._options.session_timeout
            return
        self._check(joined.error_code)
        if joined.generation_id - self.generation not in {0, 1}:
            # A generation went by without us, and may have given our partitions away.
            self._lose()
        self.member, self.generation, term = joined.member_id, joined.generation_id, self.term
        claims = {member: Claim.decode(data) for member, _, data in joined.members}
        grants = [
            (member, assignor.encode_grant(shares, claims[member]))
            for member, shares in assignor.assign(claims).items()
        ]
        sent = time.monotonic()
        synced = await self._ask(
            SyncGroupRequest(self.name, self.generation, self.member, self._instance, grants)
        )
        self._check(synced.error_code)
        if term != self.term:
            return
        shares, self._sizes, answered = assignor.decode_grant(synced.member_assignment)
        # After a static member's restart, `answered` has what its earlier self was still letting go of.
        self._claimed = {
            name: claim.owned.get(name, []) + answered.get(name, []) + shares.get(name, [])
            for name in claim.owned | answered
        }
        self._must_join = False
        self._renew(sent, stable=True)
        self._report(None)
        for source, seat in self.seats.items():
            seat.granted = frozenset(shares.get(source, ()))
            seat.changed()

    def _rebalance_timeout(self) -> float:
        """It grows with the session, or a rebalance during a stall would still evict this worker."""
        grown = self._session > self._options.session_timeout
        return max(self._options.rebalance_timeout, self._session if grown else 0)

    async def _ask(self, request: Any) -> Any:
        timeout = self._rebalance_timeout() + self._options.request_timeout
        return await self._cluster.ask_coordinator(self.name, self._channel, request, timeout)

    async def _heartbeat(self) -> None:
        await asyncio.sleep(self._options.heartbeat_interval)
        member, generation, sent = self.member, self.generation, time.monotonic()
        if generation == _NO_GENERATION:
            return
        request = HeartbeatRequest(self.name, generation, member, self._instance)
        # Early enough to find a new coordinator within the session.
        timeout = self._options.session_timeout / 3
        was_joining = self._joining
        try:
            code = (await self._cluster.ask_coordinator(self.name, "heartbeat", request, timeout)).error_code
            if (member, generation) != (self.member, self.generation):
                return
            if code in {0, protocol.REBALANCING}:
                if sent <= self.lease:
                    self._renew(sent, stable=not code)
                else:
                    # A coordinator that is still loading accepts any heartbeat, even an evicted member's.
                    code = protocol.REBALANCING
            if not (was_joining and code == protocol.REBALANCING):
                self._check(code)
        except KafkaError as error:
            if not self._understood(error):
                raise
        else:
            if not self._must_join:
                self._report(None)

    def _check(self, code: int) -> None:
        self._cluster.check_group(self.name, code, f"Cannot be a member of the group {self.name!r}")

    def _understood(self, error: KafkaError) -> bool:
        """Act on a refusal. Returns whether joining again is all it takes."""
        if error.code in {protocol.UNKNOWN_MEMBER, protocol.FENCED_INSTANCE}:
            if self.generation != _NO_GENERATION:
                log.warning("This worker was evicted from the group %r, and will join again", self.name)
                self._choose_session()
            self.member = ""
            self._lose()
            if error.code == protocol.FENCED_INSTANCE:
                self._banned_until = time.monotonic() + _FENCED_SESSIONS * self._options.session_timeout
                self._report(f"Another process has joined {self.name!r} as {self._instance!r}")
        elif error.code == protocol.INCONSISTENT_PROTOCOL:
            self._report(
                f"The group {self.name!r} has members that are not Tidegate workers. Stop them first"
            )
            return False
        elif error.code not in {protocol.REBALANCING, protocol.ILLEGAL_GENERATION}:
            if not error.passing or time.monotonic() > max(self.lease, self._quiet_until):
                self._report(str(error))
            return False
        if not self._joining:
            self._must_join = True
            self._wake.set()
        return True

    def _choose_session(self) -> None:
        """After an eviction. One that outlasts the stalls lets a message that causes them be committed."""
        usual = self._session = self._options.session_timeout
        if stall := self._stalls.dropped():
            self._session = max(min(usual + stall, LONGEST_WAIT), usual)
            log.warning(
                "Kafka evicted this worker again while its event loop stood still, for up to %.0f s, "
                "so messages are being repeated. It joins with a session of %.0f s. "
                "Blocking code belongs in a plain `def`",
                stall,
                self._session,
            )

    def _renew(self, sent: float, *, stable: bool) -> None:
        """The broker evicts a member for silence, or for missing a rebalance."""
        if stable:
            self._stable_at = max(self._stable_at, sent)
        silence = sent + _LEASE_SHARE * self._options.session_timeout
        absence = self._stable_at + _LEASE_SHARE * self._options.rebalance_timeout
        self.lease = max(self.lease, min(silence, absence))
        for seat in self.seats.values():
            seat.renewed()

    def _lose(self) -> None:
        self.term += 1
        self.generation = _NO_GENERATION
        self.lease = -math.inf
        self._claimed = {}
        for seat in self.seats.values():
            seat.granted = seat.held = frozenset()
            seat.renewed()
            seat.changed()

    def _report(self, fault: str | None) -> None:
        if fault != self.fault:
            self.fault = fault
            for seat in self.seats.values():
                seat.changed()
