"""Real Kafka and RabbitMQ servers for the tests."""

from .discovery import BROKERS, download, running
from .errors import BrokerFailed, BrokerUnavailable
from .kafka import NativeKafka
from .ports import free_port
from .rabbitmq import NativeRabbitMQ

__all__ = [
    "BROKERS",
    "BrokerFailed",
    "BrokerUnavailable",
    "NativeKafka",
    "NativeRabbitMQ",
    "download",
    "free_port",
    "running",
]
