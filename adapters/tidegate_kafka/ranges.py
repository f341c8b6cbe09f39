"""Which offsets of a source a new group or a replay reads."""

import math

from tidegate.broker import Replay, Source
from tidegate.errors import BrokerError, ConfigError
from tidegate_kafka.cluster import EARLIEST, LATEST, Cluster
from tidegate_kafka.notes import Notes, Ranges
from tidegate_kafka.reader import NO_STOP


async def fix_start(cluster: Cluster, notes: Notes, source: str, *, was_missing: bool) -> Ranges | None:
    """Resolve `start_from` once for the group, so that nothing which comes after that is ever skipped.

    Partitions that are added later, and a topic that is made later, are read from their beginning.
    """
    if (start := cluster.options.start_from) == "earliest":
        return None

    async def measure() -> Ranges:
        topic_id = cluster.topic(source).id
        if was_missing and start == "latest":
            return Ranges(topic_id=topic_id, offsets={})
        starts = await _at(cluster, source, None if start == "latest" else start)
        return Ranges(topic_id=topic_id, offsets={number: (at, NO_STOP) for number, at in starts.items()})

    return await notes.fix(f"start/{start}", measure)


async def fix_replay(cluster: Cluster, notes: Notes, source: str, replay: Replay) -> Ranges:
    ranges = await notes.fix(f"replay/{replay.name}", lambda: _measure(cluster, source, replay))
    check_replay(cluster, source, replay, ranges)
    return ranges


def check_replay(cluster: Cluster, source: str, replay: Replay, ranges: Ranges) -> None:
    if ranges.topic_id != cluster.topic(source).id:
        raise BrokerError(f"The topic {source!r} is newer than the replay {replay.name!r}. Use another name")


async def count(cluster: Cluster, notes: Notes, source: Source) -> int:
    replay = source.replay or Replay("")
    await cluster.refresh([source.name])
    ranges = await notes.ranges(f"replay/{replay.name}") or await _measure(cluster, source.name, replay)
    firsts = await cluster.offsets(cluster.partitions(source.name), EARLIEST)
    spans = ((ranges.offsets.get(number, (0, 0)), first) for (_, number), first in firsts.items())
    return sum(max(stop - max(start, first), 0) for (start, stop), first in spans)


async def _measure(cluster: Cluster, source: str, replay: Replay) -> Ranges:
    if replay.queue is not None:
        raise ConfigError("On Kafka, a replay takes times or offsets, not a queue")
    topic = cluster.topic(source)
    if unknown := replay.offsets.keys() - topic.leaders.keys():
        raise ConfigError(f"The topic {source!r} has no partition {min(unknown)}")
    starts = await _at(cluster, source, replay.since or 0)
    stops = await _at(cluster, source, replay.until)
    offsets = {}
    for number in replay.offsets or topic.leaders:
        asked = replay.offsets.get(number, range(NO_STOP))
        start, stop = max(starts[number], asked.start), min(stops[number], asked.stop)
        if start < stop:
            offsets[number] = start, stop
    return Ranges(topic_id=topic.id, offsets=offsets)


async def _at(cluster: Cluster, source: str, seconds: float | None) -> dict[int, int]:
    """Each partition's first offset from that time on, or else its end."""
    partitions = cluster.partitions(source)
    offsets = await cluster.offsets(partitions, LATEST)
    if seconds is not None:
        # Rounded first, since a float is seldom exactly the millisecond that it stands for.
        at = EARLIEST if seconds <= 0 else math.ceil(round(seconds * 1000, 2))
        found = await cluster.offsets(partitions, at)
        offsets |= {partition: offset for partition, offset in found.items() if offset >= 0}
    return {number: offset for (_, number), offset in offsets.items()}
