"""Who gets which partition. No broker."""

from collections import Counter

from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment
from hypothesis import given
from hypothesis import strategies as st

from tidegate_kafka.assignor import Claim, assign, decode_grant, encode_grant

SIZES = {"a": 1, "b": 1, "c": 2, "d": 3, "e": 7, "f": 12}
groups = st.dictionaries(st.sampled_from("uvwxyz"), st.sets(st.sampled_from(sorted(SIZES))), min_size=1)


def flat(shares):
    return {(source, number) for source, numbers in shares.items() for number in numbers}


def settle(members, owned, sizes=SIZES):
    """Rebalance until nobody has anything to let go of. No partition may go to one while another has it."""
    for _ in range(4):
        claims = {
            member: Claim(
                sizes={name: sizes[name] for name in sources}, owned=owned.get(member, {}), generation=1
            )
            for member, sources in members.items()
        }
        grants = assign({member: Claim.decode(claim.encode([])) for member, claim in claims.items()})
        for member, grant in grants.items():
            assert all(
                flat(grant).isdisjoint(flat(claims[other].owned)) for other in members if other != member
            )
        owned = grants
        if all(flat(claims[member].owned) <= flat(grants[member]) for member in members):
            return grants
    raise AssertionError("The group keeps rebalancing")


@given(st.lists(groups, min_size=1, max_size=5))
def test_each_partition_ends_with_one_of_its_own_members(changes):
    owned = {}
    for members in changes:
        owned = settle(members, owned)
        assert settle(members, owned) == owned
        wanted = {
            (source, number)
            for sources in members.values()
            for source in sources
            for number in range(SIZES[source])
        }
        assert Counter(each for grant in owned.values() for each in flat(grant)) == Counter(wanted)
        for source in SIZES:
            counts = [len(owned[member].get(source, ())) for member in members if source in members[member]]
            assert sum(counts) in (0, SIZES[source])
            assert max(counts, default=0) - min(counts, default=0) <= 1


def test_small_sources_are_spread_and_a_new_one_moves_none():
    sizes = {f"s{number}": 1 for number in range(10)}
    alone = settle({"u": sizes}, {}, sizes)
    both = settle({"u": sizes, "v": sizes}, alone, sizes)
    assert [len(grant) for grant in both.values()] == [5, 5]
    sizes["a"] = 1
    after = settle({"u": sizes, "v": sizes}, both, sizes)
    assert all(flat(both[member]) <= flat(after[member]) for member in both)


def test_of_two_claims_the_later_generation_wins():
    claims = {
        member: Claim(sizes={"a": 1}, owned={"a": [0]}, generation=generation)
        for member, generation in (("u", 1), ("v", 2))
    }
    assert assign(claims) == {"u": {}, "v": {"a": [0]}}


def test_a_grant_is_read_with_or_without_what_was_owned():
    bare = ConsumerProtocolMemberAssignment(0, [("a", [0])], b'{"a":2}')
    assert decode_grant(bare.encode()) == ({"a": [0]}, {"a": 2}, {})
    grant = encode_grant({"a": [0]}, Claim(sizes={"a": 2}, owned={"a": [0, 1]}, generation=1))
    assert decode_grant(grant) == ({"a": [0]}, {"a": 2}, {"a": [0, 1]})
    assert ConsumerProtocolMemberAssignment.decode(grant) == bare
