"""Tidegate's adapter for Apache Kafka.

It speaks through aiokafka's connections, requests and record codecs, but not through its consumer and
producer. Those give no proof of membership, create topics by looking at them, drop one partition's
records when another's are unreadable, and stop every source at each rebalance.
"""

from tidegate_kafka.broker import Kafka
from tidegate_kafka.message import KafkaMessage

__all__ = ["Kafka", "KafkaMessage"]
