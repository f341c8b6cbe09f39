"""Sorting returned messages by their delivery counts."""

from types import SimpleNamespace

from tidegate_rabbitmq import takeover


def test_the_front_message_that_a_dying_owners_tether_took_is_sorted_back():
    front = SimpleNamespace(name="front", queue="front", on_arrival=None)
    epoch = SimpleNamespace(follows_whole=True, topology=SimpleNamespace(front=front))
    arrivals = [(1, 1), (2, 1), (0, 2), (3, 0)]
    with takeover._collecting(epoch, front, "quorum") as taken:
        front.on_arrival(front, [SimpleNamespace(number=at, deliveries=count) for at, count in arrivals])
    assert [message.number for message in taken] == [0, 1, 2, 3]
