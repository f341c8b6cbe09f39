"""Workers with options, and a look at what the broker has stored."""

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.protocol.group import LeaveGroupRequest
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.util import calc_crc32c
from aiokafka.structs import OffsetAndMetadata

from tests.rigs import RecordingSink, eventually
from tidegate.broker import side_name


async def start(rig, source, options="", *, sink=None, read_ahead=1000, **sink_options):
    """A sink on an adapter of its own. `options` is the query of the URL."""
    sink = sink or RecordingSink(**sink_options)
    sink.broker = rig.broker(f"{rig.url}?{options}")
    await sink.broker.connect(rig.group)
    return await rig.subscribe(sink.broker, source, sink, read_ahead)


def side(rig, source, purpose):
    return side_name(source, rig.group, purpose)


def consumer(rig, *topics, **options):
    return AIOKafkaConsumer(*topics, bootstrap_servers=rig.url.removeprefix("kafka://"), **options)


async def put(rig, source, partition, bodies):
    sends = [await rig.producer.send(source, body, partition=partition) for body in bodies]
    for send in sends:
        await send


async def put_unreadable(rig, topic, partition=0):
    """One batch, in which the second of three records has a header name that is not UTF-8."""
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 1000)
    for offset, (body, name) in enumerate([(b"before", "fine"), (b"bad", "XXXX"), (b"after", "fine")]):
        builder.append(offset, None, None, body, [(name, b"")])
    batch = builder.build().replace(b"XXXX", b"\xff" * 4)
    batch[17:21] = calc_crc32c(bytes(batch[21:])).to_bytes(4)
    request = ProduceRequest(None, -1, 5000, [(topic, [(partition, bytes(batch))])])
    reply = await rig.producer.client.send(1, request)
    assert reply.topics[0][1][0][1] == 0


async def committed(rig, source, partition=0):
    key = TopicPartition(source, partition)
    return (await rig.admin.list_consumer_group_offsets(rig.group, partitions=[key])).get(key)


async def commits_reach(rig, source, offset, partition=0):
    async def reached():
        # A coordinator that is still loading answers with nothing.
        found = await committed(rig, source, partition)
        return found is not None and found.offset == offset

    await eventually(reached, f"a commit of {offset}")


async def overwrite(rig, source, offset, metadata=""):
    """Commit from outside the group, as Kafka's own tool does."""
    async with consumer(rig, group_id=rig.group, enable_auto_commit=False) as outsider:
        outsider.assign([TopicPartition(source, 0)])
        await outsider.commit({TopicPartition(source, 0): OffsetAndMetadata(offset, metadata)})


async def bounds(rig, topic, partition=0):
    """The partition's first offset, and its end."""
    key = TopicPartition(topic, partition)
    async with consumer(rig) as reader:
        return (await reader.beginning_offsets([key]))[key], (await reader.end_offsets([key]))[key]


async def configure(rig, topic, settings):
    """Replaces all of the topic's own settings."""
    (reply,) = await rig.admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, topic, settings)])
    assert [code for code, *_ in reply.resources] == [0]


async def evict(rig):
    """Remove every member, as the end of their sessions would."""
    coordinator = await rig.admin.find_coordinator(rig.group)
    (reply,) = await rig.admin.describe_consumer_groups([rig.group], coordinator)
    for member in reply.to_object()["groups"][0]["members"]:
        await rig.admin._send_request(LeaveGroupRequest(rig.group, member["member_id"]), coordinator)
