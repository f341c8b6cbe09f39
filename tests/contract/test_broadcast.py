"""The channel that a group's workers and operators share."""

import asyncio
import contextlib

from tests.rigs import eventually, on

READY = ("", None)


@contextlib.asynccontextmanager
async def listening(broker):
    """A list that grows with whatever is heard, starting with the kept values."""
    heard = []

    async def listen():
        async for item in broker.listen():
            heard.append(item)

    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(listen())
        await eventually(lambda: READY in heard, "the end of the kept values")
        yield heard
        task.cancel()


@on("memory", "kafka", "rabbitmq")
async def test_a_broadcast_reaches_every_listener_of_its_group(rig):
    sender, peer, stranger = await rig.connect(), await rig.connect(), await rig.connect(rig.new_group())
    sent = [("a", b"1"), ("a", b"\xff"), ("b", b""), ("a", None)]
    async with listening(sender) as own, listening(peer) as heard, listening(stranger) as overheard:
        for key, value in sent:
            await sender.broadcast(key, value, keep=True)
        await peer.broadcast("beat", b"1", keep=False)
        await eventually(lambda: len(own) > 5 and len(heard) > 5, "five broadcasts")
        await stranger.broadcast("theirs", b"1", keep=False)
        await eventually(lambda: len(overheard) > 1, "the other group's broadcast")

    for items in own, heard:
        assert [item for item in items if item[0] != "beat"] == [READY, *sent]
        assert items.count(("beat", b"1")) == 1
    assert overheard == [READY, ("theirs", b"1")]


@on("memory", "kafka", "rabbitmq")
async def test_a_later_listener_gets_the_latest_kept_values(rig):
    sender = await rig.connect()
    for key, value in (
        ("pause", b"old"),
        ("erased", b"1"),
        ("pause", b"new"),
        ("erased", None),
        ("empty", b""),
    ):
        await sender.broadcast(key, value, keep=True)
    await sender.broadcast("beat", b"1", keep=False)
    await sender.close()

    async with listening(await rig.connect()) as heard:
        assert sorted(heard[:-1]) == [("empty", b""), ("pause", b"new")]


@on("kafka", "rabbitmq")
async def test_listening_lives_through_a_reconnection(rig):
    proxy = await rig.proxy()
    listener, sender = rig.broker(proxy.url), await rig.connect()
    await listener.connect(rig.group)
    async with listening(listener) as heard:
        proxy.refuse()
        await sender.broadcast("pause", b"1", keep=True)
        proxy.heal()
        await eventually(lambda: ("pause", b"1") in heard, "what was kept during the outage")
