"""URLs and options, as people type them."""

import asyncio
import ssl

import pytest

from tidegate.errors import BrokerError, ConfigError
from tidegate_rabbitmq import RabbitMQ
from tidegate_rabbitmq.options import check_options

from .support import on_classic


def test_a_url_gives_the_address_the_vhost_and_the_options():
    url = " AMQPS://me:p%40ss@Rabbit.example/bill%2Fing?Heartbeat=30&consumer_timeout=2h&lanes=4&frame_max=8192\r\n"
    options = check_options(url, None, None, None, 5, 8)
    assert options[1:] == (30, 7200, 5, 8)
    assert options.address == "rabbit.example:5671"
    parameters = options.parameters
    assert (parameters.virtual_host, parameters.credentials.password) == ("bill/ing", "p@ss")
    assert parameters.frame_max == 8192
    assert parameters.ssl_options.context.check_hostname


@pytest.mark.parametrize(
    ("url", "options", "text"),
    [
        ("http://me:hunter2@host", {}, "must look like"),
        ("amqp://me:hunter2/x@host", {}, "Percent-encode"),
        ("amqp://me:12?hunter2@host", {}, "Percent-encode"),
        ("amqp://me:hunter2@[host", {}, "must look like"),
        ("amqp://host?colour=hunter2", {}, "unknown or bad option among: colour"),
        ("amqp://host?frame_max=hunter2", {}, "among: frame_max"),
        ("amqp://host?heartbeat=0", {}, "heartbeat must be at least 1"),
        ("amqp://host?lanes=hunter2", {}, "lanes: expected a whole number"),
        ("amqp://host", {"consumer_timeout": "soon"}, "consumer_timeout: expected a duration"),
        ("amqp://host", {"ssl": ssl.create_default_context()}, "amqps://"),
        ("amqps://me:hunter2@host?cacertfile=/no/such.pem", {}, "cacertfile"),
    ],
)
def test_a_mistake_is_named_without_the_password(url, options, text):
    with pytest.raises(ConfigError, match=text) as raised:
        RabbitMQ(url, **options)
    assert "hunter2" not in str(raised.value)


@on_classic
async def test_connecting_to_a_silent_broker_times_out_and_can_be_cancelled(rig):
    proxy = await rig.proxy()
    proxy.black_hole()
    with pytest.raises(BrokerError, match="no answer in time"):
        await rig.broker(f"{proxy.url}?stack_timeout=0.2").connect(rig.group)
    for patience in 0, 0.001, 0.1:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(patience):
                await rig.broker(proxy.url).connect(rig.group)
