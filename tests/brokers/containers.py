"""The brokers in Docker, through testcontainers."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import docker
from testcontainers.core.container import DockerContainer
from testcontainers.core.wait_strategies import LogMessageWaitStrategy

from .errors import BrokerFailed
from .install import KAFKA_VERSION, RABBITMQ_VERSION
from .kafka import SINGLE_NODE_SETTINGS, NativeKafka
from .ports import HOST, free_port
from .rabbitmq import NO_BUSY_WAIT, NativeRabbitMQ

KAFKA_IMAGE = f"apache/kafka:{KAFKA_VERSION}"
RABBITMQ_IMAGE = f"rabbitmq:{RABBITMQ_VERSION}"


def docker_runs() -> bool:
    """Whether an engine answers on this machine. A remote one would publish to its own loopback."""
    host = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    if not host.startswith("unix://") or not Path(host.removeprefix("unix://")).exists():
        return False
    try:
        with contextlib.closing(docker.from_env(timeout=5)) as client:
            return bool(client.ping())
    except docker.errors.DockerException, OSError:
        return False


def pull(image: str) -> None:
    try:
        with contextlib.closing(docker.from_env()) as client:
            if not client.images.list(image):
                client.images.pull(image)
    except (docker.errors.DockerException, OSError) as error:
        raise BrokerFailed(f"Docker could not pull {image}: {error}") from error


@contextlib.contextmanager
def kafka() -> Iterator[str]:
    port = free_port()
    settings = {
        **SINGLE_NODE_SETTINGS,
        "controller.quorum.voters": "1@localhost:9093",
        # The broker reaches itself through INTERNAL, because the published port exists only outside.
        "listeners": "HOST://:9092,CONTROLLER://localhost:9093,INTERNAL://localhost:9094",
        "advertised.listeners": f"HOST://{HOST}:{port},INTERNAL://localhost:9094",
        "listener.security.protocol.map": "HOST:PLAINTEXT,CONTROLLER:PLAINTEXT,INTERNAL:PLAINTEXT",
        "inter.broker.listener.name": "INTERNAL",
    }
    env = {f"KAFKA_{key.upper().replace('.', '_')}": str(value) for key, value in settings.items()}
    env["KAFKA_HEAP_OPTS"] = "-Xms128m -Xmx512m"
    with _container(KAFKA_IMAGE, env, 9092, port, NativeKafka.ready_line):
        yield f"kafka://{HOST}:{port}"


@contextlib.contextmanager
def rabbitmq() -> Iterator[str]:
    port = free_port()
    env = {"RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": NO_BUSY_WAIT}
    with _container(RABBITMQ_IMAGE, env, 5672, port, NativeRabbitMQ.ready_line):
        yield f"amqp://guest:guest@{HOST}:{port}/"


def _container(
    image: str, env: Mapping[str, str], inner_port: int, port: int, ready_line: str
) -> DockerContainer:
    container = DockerContainer(image).with_envs(**env)
    # with_bind_ports() takes no address and publishes on every interface. Docker's client takes this pair.
    container.ports[str(inner_port)] = (HOST, port)
    return container.waiting_for(LogMessageWaitStrategy(ready_line).with_startup_timeout(120))
