"""Chooses where a broker comes from: the environment, Docker, or a native process."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

from . import containers, install
from .errors import BrokerFailed, BrokerUnavailable
from .kafka import NativeKafka
from .native import NativeBroker
from .ports import is_listening
from .rabbitmq import NativeRabbitMQ


@dataclass(frozen=True)
class Broker:
    title: str
    variable: str
    example: str
    image: str
    container: Callable[[], contextlib.AbstractContextManager[str]]
    install: Callable[[], object]
    native: Callable[[], NativeBroker]


BROKERS = {
    "kafka": Broker(
        title="Kafka",
        variable="TEST_KAFKA_URL",
        example="kafka://host:9092",
        image=containers.KAFKA_IMAGE,
        container=containers.kafka,
        install=install.kafka_jars,
        native=NativeKafka,
    ),
    "rabbitmq": Broker(
        title="RabbitMQ",
        variable="TEST_RABBITMQ_URL",
        example="amqp://guest:guest@host:5672/",
        image=containers.RABBITMQ_IMAGE,
        container=containers.rabbitmq,
        install=install.rabbitmq_prefix,
        native=NativeRabbitMQ,
    ),
}


def download(name: str) -> None:
    """Fetch whatever `running(name)` would otherwise have to fetch."""
    broker = BROKERS[name]
    if os.environ.get(broker.variable):
        return
    if containers.docker_runs():
        containers.pull(broker.image)
    else:
        broker.install()


@contextlib.contextmanager
def running(name: str) -> Iterator[str]:
    """Yield the URL of a running "kafka" or "rabbitmq", and afterwards end it if we started it."""
    broker = BROKERS[name]
    if url := os.environ.get(broker.variable):
        _check_reachable(broker, url)
        yield url
    elif containers.docker_runs():
        with broker.container() as url:
            yield url
    else:
        try:
            server = broker.native()
        except BrokerUnavailable as error:
            raise BrokerUnavailable(f"{error} Or start Docker, or set {broker.variable}.") from None
        with server:
            yield server.url


def _check_reachable(broker: Broker, url: str) -> None:
    """Fail at once on a stale URL, where each test would wait out its client's timeouts."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise BrokerFailed(f"{broker.variable} should look like {broker.example}")
    if not is_listening(port, host, timeout=5):
        raise BrokerFailed(f"{broker.variable} names {host}:{port}, where nothing answers.")
