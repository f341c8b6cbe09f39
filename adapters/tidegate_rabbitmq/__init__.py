"""Tidegate's adapter for RabbitMQ."""

from tidegate_rabbitmq.broker import RabbitMQ
from tidegate_rabbitmq.message import RabbitMessage

__all__ = ["RabbitMQ", "RabbitMessage"]
