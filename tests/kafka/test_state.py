"""What is stored with the committed offsets, and where a group starts."""

import random
import time

import pytest
from aiokafka.admin import NewPartitions

from tests.contract.support import FAILED, Worker, bodies, numbered
from tests.rigs import Record, eventually
from tidegate.history import SUSPECTED
from tidegate.reasons import Reason
from tidegate_kafka import assignment

from .support import commits_reach, committed, overwrite, put, side, start

# Half of this many, at random, need 5 KB: more than a commit's metadata holds.
SCATTERED = 40_000


async def scatter(rig, worker):
    """Settle a random half of the source, and return the bodies of the rest."""
    messages = await worker.received(SCATTERED)
    finished = set(random.Random(1).sample(range(1, SCATTERED), SCATTERED // 2))
    worker.settle(*(messages[offset] for offset in finished))
    await worker.assignment.remember(messages[0], FAILED)
    assert (await committed(rig, worker.source)).metadata.startswith("tidegate:1@")
    return [message.body for message in messages if message.offset not in finished]


async def test_a_state_too_large_for_a_commit_survives_a_crash_and_its_loss_only_repeats(rig):
    source = await rig.source()
    await rig.produce(source, numbered(SCATTERED))
    first = await Worker.start(rig, source, read_ahead=SCATTERED, crashable=True)
    unfinished = await scatter(rig, first)
    await first.crash()

    second = await Worker.start(rig, source, read_ahead=SCATTERED)
    messages = await second.received(len(unfinished))
    assert bodies(messages) == unfinished
    assert [each.history for each in messages[:2]] == [FAILED._replace(reason=""), SUSPECTED]
    assert messages[-1].history is None
    await second.stop()

    await rig.delete(side(rig, source, "state"))
    third = await Worker.start(rig, source, read_ahead=SCATTERED)
    assert bodies(await third.received(SCATTERED)) == numbered(SCATTERED)


async def test_reading_stops_at_the_states_cap_and_goes_on_below_it(rig, monkeypatch):
    monkeypatch.setattr(assignment, "STATE_BYTES", 4000)
    source = await rig.source()
    await rig.produce(source, numbered(SCATTERED))
    worker = await Worker.start(rig, source, read_ahead=2 * SCATTERED)
    await scatter(rig, worker)
    await worker.until(lambda: Reason.STATE_FULL in worker.troubles)
    # The fetch that was in flight may bring the first.
    for body in b"first", b"second":
        await rig.produce(source, [body])
        await worker.assignment.remember(worker.messages[0], FAILED)
    assert await worker.subscription.backlog() > 0
    assert b"second" not in worker.bodies

    worker.settle(*worker.messages)
    await worker.saw(b"second")
    assert not worker.troubles


async def test_a_death_straight_after_the_first_delivery_is_known(rig):
    source = await rig.source()
    await rig.produce(source, [b"deadly"])
    first = await Worker.start(rig, source, crashable=True)
    await first.received(1)
    await first.crash()
    second = await Worker.start(rig, source)
    await second.owning()
    await rig.produce(source, [b"later"])
    assert [each.history for each in await second.received(2)] == [SUSPECTED, None]
    await second.stop()
    assert [each.history for each in await (await start(rig, source)).received(2)] == [None, None]


@pytest.mark.parametrize(("offset", "metadata"), [(0, ""), (4, ""), (4, "theirs"), (4, "kept")])
async def test_a_reset_runs_everything_from_there_again(rig, offset, metadata):
    source = await rig.source()
    await rig.produce(source, numbered(10))
    first = await start(rig, source)
    first.settle(*(await first.received(10))[1:])
    await first.broker.close()
    if metadata == "kept":
        metadata = (await committed(rig, source)).metadata
    await overwrite(rig, source, offset, metadata)
    assert bodies(await (await start(rig, source)).received(10 - offset)) == numbered(10)[offset:]


async def test_a_reset_of_the_side_topics_skips_no_copy(rig):
    source = await rig.source()
    await rig.produce(source, [b"costly", b"delayed"])
    first = await start(rig, source)
    costly, delayed = await first.received(2)
    await first.assignment.park(costly, FAILED._replace(reason=Reason.COSTLY))
    await first.assignment.delay(delayed, FAILED, 0)
    first.settle(costly, delayed)
    await first.broker.close()
    for purpose in "costly", "delay":
        await overwrite(rig, side(rig, source, purpose), 1)

    second = await start(rig, source)
    (await second.owning()).return_costly(1)
    assert sorted(bodies(await second.received(2))) == [b"costly", b"delayed"]


async def test_an_offset_past_the_end_loses_nothing(rig):
    source = await rig.source()
    await rig.produce(source, numbered(3))
    await overwrite(rig, source, 1000)
    assert bodies(await (await start(rig, source)).received(3)) == numbered(3)


async def test_latest_is_fixed_once_and_an_added_partition_is_read_whole(rig):
    source = await rig.source()
    await rig.produce(source, [b"old"])
    first = await start(rig, source, "start_from=latest", read_ahead=0)
    await first.broker.close()
    await rig.admin.create_partitions({source: NewPartitions(2)})
    await eventually(lambda: has_partition(rig, source, 1))
    for partition in 0, 1:
        await put(rig, source, partition, [b"new"])

    second = await start(rig, source, "start_from=latest&metadata_max_age=0.1", settle=True)
    await rig.admin.create_partitions({source: NewPartitions(3)})
    await eventually(lambda: has_partition(rig, source, 2))
    await put(rig, source, 2, [b"new"])
    await commits_reach(rig, source, 1, partition=2)
    assert sorted((each.partition, each.body) for each in second.messages) == [(n, b"new") for n in range(3)]


async def has_partition(rig, source, number):
    rig.producer.client.add_topic(source)
    await rig.producer.client.force_metadata_update()
    return number in await rig.producer.partitions_for(source)


async def test_a_group_can_start_from_a_time(rig):
    source = await rig.source()
    now = int(time.time())
    await rig.produce(source, [Record(b"%d" % age, timestamp=now - age) for age in (30, 20, 10)])
    assert bodies(await (await start(rig, source, f"start_from={now - 20}")).received(2)) == [b"20", b"10"]
