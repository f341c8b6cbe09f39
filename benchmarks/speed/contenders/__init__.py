"""One module for each contender. Its `run(job)` consumes until the process is ended."""

from typing import Literal, NamedTuple


class Contender(NamedTuple):
    name: str
    module: str
    role: Literal["tidegate", "bare", "peer"]
    brokers: tuple[str, ...]


_KAFKA, _RABBITMQ = ("kafka",), ("classic", "quorum")
BROKERS = _KAFKA + _RABBITMQ

CONTENDERS = [
    Contender("tidegate", "with_tidegate", "tidegate", BROKERS),
    Contender("aiokafka", "with_aiokafka", "bare", _KAFKA),
    Contender("pika", "with_pika", "bare", _RABBITMQ),
    Contender("aio-pika", "with_aio_pika", "bare", _RABBITMQ),
    Contender("faststream", "with_faststream", "peer", BROKERS),
    Contender("quix", "with_quix", "peer", _KAFKA),
    Contender("pyrallel", "with_pyrallel", "peer", _KAFKA),
    Contender("faust", "with_faust", "peer", _KAFKA),
    Contender("rabbitkit", "with_rabbitkit", "peer", _RABBITMQ),
]
