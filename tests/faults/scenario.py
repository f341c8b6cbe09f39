"""Tests that play a scenario. They mostly wait, so several play at once, each in a thread of its own."""

import asyncio
import contextlib

import pytest

from tests.brokers import BROKERS
from tests.rigs import open_rig

from .stage import Stage

REAL = ("kafka", "rabbitmq", "quorum")
BOTH = ("kafka", "quorum")


def broker_of(kind):
    return "kafka" if kind == "kafka" else "rabbitmq"


def scenario(*kinds, own_broker=None, soak=()):
    """Make a test of `async def test(stage, ...)`. Further parameters come from `parametrize`.

    With `own_broker`, a dictionary of its settings, the broker is `stage.server` and may be harmed.
    Those whose ids start with one of `soak` are played only by `make soak`.
    """

    def decorate(function):
        def test(request, kind, case, company):
            company.wait_for(request.node)

        test.__name__, test.__doc__ = function.__name__, function.__doc__
        test.scenario, test.own_broker, test.soak = function, own_broker, tuple(soak)
        marked = [pytest.param(kind, marks=getattr(pytest.mark, broker_of(kind))) for kind in kinds]
        return pytest.mark.parametrize("kind", marked)(test)

    return decorate


def cases(*values, ids=None):
    """Play a scenario once with each value as its second argument."""
    return pytest.mark.parametrize("case", values, ids=ids)


ordered_or_not = cases(True, False, ids=["ordered", "unordered"])


@contextlib.asynccontextmanager
async def staged(kind, url=None, own_broker=None):
    async with contextlib.AsyncExitStack() as stack:
        server = None
        if url is None:
            server = BROKERS[broker_of(kind)].native()
            server.settings.update(own_broker or {})
            stack.callback(server.close)
            await asyncio.to_thread(server.start)
        rig = await stack.enter_async_context(open_rig(kind, url or server.url))
        if rig.partitioned:
            from aiokafka import AIOKafkaProducer

            # The rig's own sends 16 KiB at a time, which takes minutes for a gigabyte.
            rig.producer = await stack.enter_async_context(
                AIOKafkaProducer(
                    bootstrap_servers=rig.url.removeprefix("kafka://"),
                    enable_idempotence=True,
                    max_batch_size=256 << 10,
                )
            )
        yield await stack.enter_async_context(Stage(rig, server))


async def play(item, url):
    parameters, test = item.callspec.params, item.function
    async with staged(parameters["kind"], url, test.own_broker) as stage:
        await test.scenario(stage, *([parameters["case"]] if "case" in parameters else []))
        assert stage.checked, "Every scenario ends with stage.check()"
