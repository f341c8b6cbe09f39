"""Who gets which partition. No I/O.

Cooperative: a partition that must move goes to nobody until its owner has let go of it and joined again.
So no member stops for a rebalance, and none waits for another's drain.
"""

import itertools
from collections import Counter
from collections.abc import Mapping

from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment, ConsumerProtocolMemberMetadata
from pydantic import BaseModel, TypeAdapter

PROTOCOL = "tidegate-1"

Shares = dict[str, list[int]]
_SIZES = TypeAdapter(dict[str, int])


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
    def decode(cls, data: bytes) -> "Claim":
        return cls.model_validate_json(ConsumerProtocolMemberMetadata.decode(data).user_data)


def encode_grant(shares: Shares, claim: Claim) -> bytes:
    """Names the sizes that it answers, since a restarted static member gets its last grant again."""
    grant = ConsumerProtocolMemberAssignment(0, list(shares.items()), _SIZES.dump_json(claim.sizes))
    return bytes(grant.encode())


def decode_grant(data: bytes) -> tuple[Shares, dict[str, int]]:
    if not data:
        return {}, {}
    grant = ConsumerProtocolMemberAssignment.decode(data)
    return dict(grant.assignment), _SIZES.validate_json(grant.user_data)


def assign(claims: Mapping[str, Claim]) -> dict[str, Shares]:
    """Spread each source evenly over its own members, moving as little as possible."""
    owners = {
        (source, number): member
        for member, claim in sorted(claims.items(), key=lambda each: each[1].generation)
        for source, numbers in claim.owned.items()
        for number in numbers
    }
    grants: dict[str, Shares] = {member: {} for member in claims}
    load: Counter[str] = Counter()
    for source in sorted({source for claim in claims.values() for source in claim.sizes}):
        members = sorted(member for member, claim in claims.items() if source in claim.sizes)
        size = max(claims[member].sizes[source] for member in members)
        shares: Shares = {member: [] for member in members}
        for number in range(size):
            if (owner := owners.get((source, number))) in shares:
                shares[owner].append(number)
        each, extra = divmod(size, len(members))
        # The odd partitions go to whoever has least so far, else to whoever has them already.
        members.sort(key=lambda member: (load[member], -len(shares[member])))
        quotas = {member: each + (rank < extra) for rank, member in enumerate(members)}
        kept = {member: shares[member][:quota] for member, quota in quotas.items()}
        free = iter(sorted(set(range(size)).difference(*kept.values())))
        for member, quota in quotas.items():
            load[member] += quota
            gained = itertools.islice(free, quota - len(kept[member]))
            if share := kept[member] + [number for number in gained if (source, number) not in owners]:
                grants[member][source] = sorted(share)
    return grants
