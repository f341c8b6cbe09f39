"""A broker of our own, whose queues are damaged or slow."""

import asyncio
import shutil
import time

import pytest

from tests.brokers import NativeRabbitMQ
from tests.contract.support import Worker, numbered, successor
from tests.rigs import eventually
from tests.rigs.fixtures import open_rig
from tidegate.broker import Source
from tidegate.errors import BrokerError
from tidegate_rabbitmq import channel

from .support import side
from .test_handover import either_order

pytestmark = pytest.mark.rabbitmq


@pytest.fixture(scope="module")
def server():
    with NativeRabbitMQ() as broker:
        yield broker


@pytest.fixture
async def own(server):
    async with open_rig("quorum", server.url) as rig:
        yield rig


def process(queue):
    """The name of a quorum queue's Erlang process."""
    return f"'%2F_{queue}'"


async def stalling(server, queue):
    """Returns a function after which the queue applies nothing for a second, as when its disk is slow.

    The broker watches for a file, since `rabbitmqctl` can take longer to start than a stop may last.
    """
    name, cue = process(queue), server.folder / f"stall-{queue}"
    stall = f'sys:suspend({name}), file:delete("{cue}"), timer:sleep(1000), sys:resume({name})'
    watch = f'case filelib:is_file("{cue}") of true -> {stall}; false -> timer:sleep(5), Watch() end'
    await asyncio.to_thread(server.ctl, "eval", f"spawn(fun Watch() -> {watch} end).")

    def stall_now():
        cue.touch()
        while cue.exists():
            time.sleep(0.005)

    return stall_now


async def test_a_quorum_queue_that_did_not_start_is_named_with_the_cause(server, own, caplog):
    source = await own.source()
    await asyncio.to_thread(
        server.ctl, "eval", f"ra:stop_server(quorum_queues, {{{process(source)}, node()}})."
    )
    with pytest.raises(BrokerError, match=f"{source}.*noproc"):
        await (await own.connect())._connector.link.sure_depth(source)

    await Worker.start(own, source)
    await eventually(lambda: "Reconnecting" in caplog.text, "the log")
    assert f"quorum queue '{source}' in vhost '/': noproc" in caplog.text


async def test_a_quorum_queue_that_does_not_answer_is_named(server, own, monkeypatch):
    worker = await Worker.start(own, await own.source(), read_ahead=0)
    await worker.owning()
    ending = worker.assignment._epoch.ending
    await asyncio.to_thread(server.ctl, "eval", f"sys:suspend({process(worker.source)}).")
    try:
        with monkeypatch.context() as patch:
            patch.setattr(channel, "_REQUEST_TIMEOUT", 1)
            worker.subscription.resize(10)
            await worker.until(ending.done, "the end of the epoch")
    finally:
        await asyncio.to_thread(server.ctl, "eval", f"sys:resume({process(worker.source)}).")
    assert f"a request for {worker.source!r} within 1 s" in str(ending.result().error)


async def test_a_queue_on_which_the_broker_fails_without_a_word_is_named(server, own, caplog):
    worker = await Worker.start(own, await own.source())
    await worker.owning()
    await worker.stop()
    (folder,) = server.folder.glob(f"data/*/stream/*{worker.source}*state*")
    shutil.rmtree(folder)

    await successor(worker)
    await eventually(lambda: "Reconnecting" in caplog.text, "the log")
    assert f"INTERNAL_ERROR, during a request for {side(own, worker.source, 'state')!r}" in caplog.text


@either_order
async def test_a_stop_outwaits_a_queue_that_stalls_on_its_last_acks(server, own, ordered):
    source = Source(await own.source(), ordered)
    await own.produce(source.name, numbered(300))
    stall = await stalling(server, source.name)
    worker = await Worker.start(own, source, read_ahead=200)
    held = await worker.received(200)
    feed = worker.assignment.intake.source
    await worker.until(lambda: feed.prefetch > 100 and feed.full and not feed._change, "a full window")
    stop, ack = feed.stop, feed.channel.ack

    async def release_and_stop():
        # The first is left out, so each of the others takes an ack of its own.
        for message in held[1:]:
            feed.release(message)
        await stop()

    def stall_and_ack(*tags):
        feed.channel.ack = ack
        stall()
        ack(*tags)

    feed.stop, feed.channel.ack = release_and_stop, stall_and_ack
    await worker.stop()

    again = await (await successor(worker, ordered=ordered)).drain()
    assert (list if ordered else sorted)(int(each.body) for each in again) == [0, *range(200, 300)]
    assert {each.history for each in again} == {None}


@either_order
async def test_a_stop_outwaits_earlier_acks_that_a_stalled_queue_has_not_applied(server, own, ordered):
    source = Source(await own.source(), ordered)
    await own.produce(source.name, numbered(600))
    worker = await Worker.start(own, source, read_ahead=200)
    held = await worker.received(200)
    feed = worker.assignment.intake.source
    await worker.until(lambda: feed.prefetch > 100 and feed.full and not feed._change, "a full window")
    (await stalling(server, source.name))()
    worker.settle(*held[1:])
    await worker.until(lambda: not feed._released, "the acks")
    await worker.stop()

    again = await (await successor(worker, ordered=ordered)).drain()
    assert (list if ordered else sorted)(int(each.body) for each in again) == [0, *range(200, 600)]
    assert {each.history for each in again} == {None}
