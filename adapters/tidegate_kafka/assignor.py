"""Who gets which partition. No I/O.

Cooperative: a partition that must move goes to nobody until its owner has let go of it and joined again.
So no member stops for a rebalance, and none waits for another's drain.
"""

import itertools
from collections import Counter
from collections.abc import Mapping
from io import BytesIO

from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment, ConsumerProtocolMemberMetadata
from pydantic import BaseModel, TypeAdapter

PROTOCOL = "tidegate-1"

Shares = dict[str, list[int]]
_SIZES = TypeAdapter(dict[str, int])
_SHARES = TypeAdapter(Shares)


class Claim(BaseModel):
    """What a member says when it joins."""

    sizes: dict[str, int]
    """Its sources, each with the number of partitions that it knows of."""
    owned: Shares
    generation: int
    serial: int = 0
    """Differs at each join, since the broker starts no rebalance for a member that repeats itself."""

    def encode(self, topics: list[str]) -> bytes:
        """Side topics go in `topics` too: the broker expires offsets of topics that no member names."""
        return bytes(ConsumerProtocolMemberMetadata(0, topics, self.model_dump_json().encode()).encode())

    @classmethod
    def decode(cls, data: bytes) -> Claim:
        return cls.model_validate_json(ConsumerProtocolMemberMetadata.decode(data).user_data)


def encode_grant(shares: Shares, claim: Claim) -> bytes:
    """Repeats the claim that it answers, since a restarted static member gets its last grant again.

    What was owned follows the standard fields, where a reader that does not know of it ignores it.
    """
    grant = ConsumerProtocolMemberAssignment(0, list(shares.items()), _SIZES.dump_json(claim.sizes))
    return bytes(grant.encode()) + _SHARES.dump_json(claim.owned)


def decode_grant(data: bytes) -> tuple[Shares, dict[str, int], Shares]:
    """The shares, then the sizes and the owned partitions of the claim."""
    if not data:
        return {}, {}, {}
    buffer = BytesIO(data)
    grant = ConsumerProtocolMemberAssignment.decode(buffer)
    owned = _SHARES.validate_json(buffer.read() or b"{}")
    return dict(grant.assignment), _SIZES.validate_json(grant.user_data), owned


def assign(claims: Mapping[str, Claim]) -> dict[str, Shares]:
    """Spread each source evenly over its own members, moving as little as possible."""
    owners = {
        (source, number): member
        for member, claim in sorted(claims.items(), key=lambda each: each[1].generation)
        for source, numbers in claim.owned.items()
        for number in numbers
    }
    sizes: dict[str, int] = {}
    owned: dict[str, Shares] = {}
    for member, claim in sorted(claims.items()):
        for source, size in claim.sizes.items():
            sizes[source] = max(size, sizes.get(source, 0))
            owned.setdefault(source, {})[member] = []
    for (source, number), member in sorted(owners.items()):
        if member in owned.get(source, ()) and number < sizes[source]:
            owned[source][member].append(number)

    grants: dict[str, Shares] = {member: {} for member in claims}
    for source, quotas in _quotas(sizes, owned).items():
        kept = {member: owned[source][member][:quota] for member, quota in quotas.items()}
        free = iter(sorted(set(range(sizes[source])).difference(*kept.values())))
        for member, quota in quotas.items():
            gained = itertools.islice(free, quota - len(kept[member]))
            if share := kept[member] + [number for number in gained if (source, number) not in owners]:
                grants[member][source] = sorted(share)
    return grants


def _quotas(sizes: Mapping[str, int], owned: Mapping[str, Shares]) -> dict[str, dict[str, int]]:
    """How many partitions each member gets. A source's odd ones stay put, unless that is uneven overall."""
    quotas = {source: dict.fromkeys(shares, sizes[source] // len(shares)) for source, shares in owned.items()}
    for source, quota in quotas.items():
        keepers = [member for member in quota if len(owned[source][member]) > quota[member]]
        for member in keepers[: sizes[source] % len(quota)]:
            quota[member] += 1
    load: Counter[str] = Counter()
    for quota in quotas.values():
        load.update(quota)

    def neediest(quota: dict[str, int]) -> str:
        return min(quota, key=lambda member: (quota[member], load[member]))

    def change(quota: dict[str, int], member: str, by: int) -> None:
        quota[member] += by
        load[member] += by

    for source, quota in quotas.items():
        for _ in range(sizes[source] - sum(quota.values())):
            change(quota, neediest(quota), 1)
    moved = True
    while moved:
        moved = False
        for quota in quotas.values():
            giver, taker = max(quota, key=lambda member: (quota[member], load[member])), neediest(quota)
            if quota[giver] > quota[taker] and load[giver] > load[taker] + 1:
                change(quota, giver, -1)
                change(quota, taker, 1)
                moved = True
    return quotas
