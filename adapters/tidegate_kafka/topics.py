"""The topics that Tidegate keeps beside a source: their names, settings and upkeep."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from aiokafka.protocol.admin import CreateTopicsRequest, DeleteRecordsRequest, DescribeConfigsRequest

from tidegate.broker import DELAY_TIERS, Destination, Source, side_name
from tidegate.errors import BrokerError, ConfigError
from tidegate_kafka import protocol
from tidegate_kafka.cluster import Cluster
from tidegate_kafka.protocol import KafkaError, Partition, check
from tidegate_kafka.tasks import log, persist

_TOPIC_RESOURCE = 2
_NAME = re.compile(r"[A-Za-z0-9._-]+")
_LONGEST_NAME = 249
_BROKER_DEFAULT = -1
_USUAL_REPLICAS = 3
# A busy broker can be many seconds behind its controller.
_CREATION_PATIENCE = 60.0
_MIB = 1 << 20
# Tidegate's own headers: two texts of 500 bytes, a topic name, and a dozen numbers.
_HEADERS_BYTES = 4096
_SIZE = "max.message.bytes"
_LARGEST_SIZE = 2**31 - 1
_PURPOSES = ("delay", "parked", "costly", "state")

_KEEP = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
_COMPACT = {"cleanup.policy": "compact"}
# Disk is freed a segment at a time. The lag lets a reader finish before what it reads is compacted.
_TUNING = {"segment.bytes": str(64 * _MIB), "segment.ms": "86400000", "min.compaction.lag.ms": "60000"}
# A delay runs from a copy's timestamp to the worker's present, so a site's default must not replace it.
_OUR_TIME = {"message.timestamp.type": "CreateTime"}
# Only compaction reads these timestamps, and a broker refuses none that it is going to replace.
_BROKERS_TIME = {"message.timestamp.type": "LogAppendTime"}
# Since Kafka 3.6. By default, 4.0 refuses the records of a worker whose clock is an hour ahead.
_TIME_LIMITS = ("message.timestamp.before.max.ms", "message.timestamp.after.max.ms")
_NO_LIMIT = str(2**63 - 1)


class Spec(NamedTuple):
    name: str
    partitions: int | None
    required: Mapping[str, str]
    """Settings without which messages or state could be lost."""
    tuning: Mapping[str, str]


class SideTopics(NamedTuple):
    delay: Spec
    parked: Spec
    costly: Spec
    state: Spec

    @property
    def snapshots(self) -> Partition:
        return Partition(self.state.name, 0)

    @property
    def notes(self) -> Partition:
        return Partition(self.state.name, 1)


class UnsafeError(BrokerError):
    def __init__(self, unsafe: Sequence[Destination]) -> None:
        changes = "; ".join(f"{name!r} needs {needs}" for name, _, needs in unsafe)
        super().__init__(f"A side topic could lose what is stored in it: {changes}")
        self.names = {each.name for each in unsafe}


def check_name(name: str, what: str) -> str:
    if not _NAME.fullmatch(name) or name in {".", ".."}:
        raise ConfigError(f"On Kafka, {what} may hold only ASCII letters, digits, '.', '_' and '-': {name!r}")
    if len(name) > _LONGEST_NAME:
        raise ConfigError(f"On Kafka, {what} may have at most {_LONGEST_NAME} characters: {name!r}")
    return name


def side_topics(source: Source, group: str) -> SideTopics:
    check_name(source.name, "a topic's name")
    own = f"replay.{check_name(source.replay.name, 'the name of a replay')}." if source.replay else ""

    def spec(purpose: str, partitions: int, required: Mapping[str, str]) -> Spec:
        name = check_name(side_name(source.name, group, purpose), "a side topic's name")
        return Spec(name, partitions, required, _TUNING | (_OUR_TIME if required == _KEEP else _BROKERS_TIME))

    return SideTopics(
        spec(f"{own}delay", len(DELAY_TIERS), _KEEP),
        spec("parked", 1, _KEEP),
        spec("costly", 1, _KEEP),
        spec("state", 2, _COMPACT),
    )


def fleet_topic(group: str) -> Spec:
    # Each listener reads all of it at the start, so compact it often. 1 MiB is the smallest segment.
    tuning = _TUNING | _BROKERS_TIME | {"segment.bytes": str(_MIB), "segment.ms": "600000"}
    return Spec(check_name(f"tidegate.{group}.fleet", "a side topic's name"), 1, _COMPACT, tuning)


def without_side_topics(names: Collection[str]) -> list[str]:
    """A name alone proves little (`orders.eu.state`), so a side topic must also have its siblings."""
    existing = set(names)

    def is_side(name: str) -> bool:
        stem, _, purpose = name.rpartition(".")
        if purpose == "fleet":
            return stem.startswith("tidegate.")
        if purpose not in _PURPOSES or "." not in stem:
            return False
        stems = {stem, *(stem[: found.start()] for found in re.finditer(r"\.replay\.", stem))}
        return any(f"{each}.{other}" in existing for each in stems for other in _PURPOSES if other != purpose)

    return sorted(name for name in existing if not is_side(name))


async def copy_bytes(cluster: Cluster, source: str) -> int:
    """The `max.message.bytes` that a copy of the source's largest record needs, or 0 if that is unknown."""
    if not await cluster.refresh([source]):
        return 0
    try:
        settings = (await _settings(cluster, [source]))[source]
    except KafkaError as error:
        if error.code != protocol.TOPIC_DENIED:
            raise
        return 0
    return min(int(settings.get(_SIZE, 0)) + _HEADERS_BYTES, _LARGEST_SIZE)


async def examine(cluster: Cluster, specs: Sequence[Spec], copy_bytes: int = 0) -> list[Destination]:
    """With `copy_bytes`, a topic for copies must also take a record of that size."""
    present = await cluster.refresh([spec.name for spec in specs])
    settings = await _settings(
        cluster, [spec.name for spec in specs if spec.name in present and spec.required]
    )
    found = []
    for spec in specs:
        actual = settings.get(spec.name, {})
        if spec.required == _KEEP and int(actual.get(_SIZE, 0)) < copy_bytes:
            spec = spec._replace(required={**_KEEP, _SIZE: str(copy_bytes)})
        if spec.name not in cluster.topics:
            if (code := cluster.errors.get(spec.name, 0)) != protocol.UNKNOWN_TOPIC:
                check(code, f"Cannot use the topic {spec.name!r}")
            found.append(Destination(spec.name, "missing", _recipe(spec)))
            continue
        actual = actual or dict(spec.required)
        changes = [f"{name}={value}" for name, value in spec.required.items() if actual.get(name) != value]
        if len(cluster.topics[spec.name].leaders) < (spec.partitions or 0):
            changes.append(f"{spec.partitions} partitions")
        found.append(Destination(spec.name, "unsafe" if changes else "ok", ", ".join(changes)))
    return found


async def ensure(cluster: Cluster, specs: Sequence[Spec], source: str | None = None) -> None:
    """Create those that are missing, fit for copies from `source`. Raise if one is unsafe."""
    found = await examine(cluster, specs)
    if missing := [spec for spec, each in zip(specs, found, strict=True) if each.status == "missing"]:
        await _create(cluster, missing, source)
        found = await persist(lambda: _examine_created(cluster, specs, source), _CREATION_PATIENCE)
    if unsafe := [each for each in found if each.status != "ok"]:
        raise UnsafeError(unsafe)


def identify(cluster: Cluster, name: str, earlier: str | None) -> str:
    """A side topic's id. Warns if it is no longer the `earlier` one."""
    current = cluster.topic(name).id
    if earlier not in {None, current}:
        log.warning("The topic %r was deleted and has been made again. What it held is lost", name)
    return current


async def trim(cluster: Cluster, below: Mapping[Partition, int]) -> None:
    for address, rows in cluster.by_leader(below).items():
        reply = await cluster.send(address, "admin", DeleteRecordsRequest(rows, _timeout_ms(cluster)))
        for name, answers in reply.topics:
            for _, _, code in answers:
                check(code, f"Cannot delete the finished records of {name!r}")


async def _examine_created(cluster: Cluster, specs: Sequence[Spec], source: str | None) -> list[Destination]:
    """Brokers hear of a new topic a moment after the controller has made it."""
    found = await examine(cluster, specs)
    for spec, (name, status, _) in zip(specs, found, strict=True):
        if status == "missing":
            # Under ZooKeeper, the first request was in vain if the topic was still being deleted.
            await _create(cluster, [spec], source)
            raise KafkaError(
                protocol.UNKNOWN_TOPIC, f"The topic {name!r} was created", "no broker shows it yet"
            )
    return found


async def _create(cluster: Cluster, specs: Sequence[Spec], source: str | None) -> None:
    # A broker's own default is one replica, which would make a copy less safe than its original.
    replicas, inherited = _USUAL_REPLICAS, {}
    if source is not None:
        replicas = cluster.topic(source).replicas
        settings = (await _settings(cluster, [source]))[source]
        # Twice, because the producer's codec may have packed a record better than ours does.
        largest = 2 * max(int(settings.get(_SIZE, 0)), _MIB) + _HEADERS_BYTES
        in_sync = min(
            int(settings.get("min.insync.replicas", 1)), cluster.options.replication_factor or replicas
        )
        inherited = {_SIZE: str(min(largest, _LARGEST_SIZE)), "min.insync.replicas": str(in_sync)}
        inherited |= {name: _NO_LIMIT for name in _TIME_LIMITS if name in settings}
    replicas = cluster.options.replication_factor or replicas
    # Metadata leaves out a broker that is down, so only the controller knows if the cluster is that small.
    fewest = replicas if source or cluster.options.replication_factor else min(len(cluster.nodes), replicas)
    for count in range(replicas, fewest, -1):
        try:
            return await _request(cluster, specs, count, inherited)
        except KafkaError as error:
            if error.code != protocol.TOO_MANY_REPLICAS:
                raise
    return await _request(cluster, specs, fewest, inherited)


async def _request(
    cluster: Cluster, specs: Sequence[Spec], replicas: int, inherited: Mapping[str, str]
) -> None:
    rows: list[tuple[object, ...]] = [
        (name, partitions or _BROKER_DEFAULT, replicas, [], list({**required, **tuning, **inherited}.items()))
        for name, partitions, required, tuning in specs
    ]
    reply = await cluster.ask_controller(CreateTopicsRequest(rows, _timeout_ms(cluster), False))
    recipes = {spec.name: _recipe(spec) for spec in specs}
    for name, code, cause in reply.topic_errors:
        if code != protocol.TOPIC_EXISTS:
            check(code, f"Cannot create the topic {name!r} ({recipes[name]})", cause)


async def _settings(cluster: Cluster, names: Iterable[str]) -> dict[str, dict[str, str]]:
    keys = [*_KEEP, _SIZE, "min.insync.replicas", *_TIME_LIMITS]
    if not (resources := [(_TOPIC_RESOURCE, name, keys) for name in names]):
        return {}

    async def attempt() -> dict[str, dict[str, str]]:
        found = {}
        reply = await cluster.ask_controller(DescribeConfigsRequest(resources))
        for code, _, _, name, entries in reply.resources:
            check(code, f"Cannot read the settings of the topic {name!r}")
            found[name] = {key: value for key, value, *_ in entries}
        return found

    return await cluster.persist(attempt, [name for _, name, _ in resources])


def _recipe(spec: Spec) -> str:
    if spec.partitions is None:
        return "any number of partitions"
    count = f"{spec.partitions} partition{'s' if spec.partitions > 1 else ''}"
    return ", ".join([count, *(f"{name}={value}" for name, value in spec.required.items())])


def _timeout_ms(cluster: Cluster) -> int:
    return round(cluster.options.request_timeout * 1000)
