"""One module for each contender. Its `run(job)` consumes until the process is ended."""

import sys
from typing import Literal, NamedTuple


class Contender(NamedTuple):
    name: str
    module: str
    role: Literal["tidegate", "bare", "peer"]
    brokers: tuple[str, ...]
    package: str = ""
    """A peer's name in peers.txt, and so of the folder where it is installed with its own dependencies."""
    python: str = sys.executable


_KAFKA, _RABBITMQ = ("kafka",), ("classic", "quorum")
BROKERS = _KAFKA + _RABBITMQ

CONTENDERS = [
    Contender("tidegate", "with_tidegate", "tidegate", BROKERS),
    Contender("aiokafka", "with_aiokafka", "bare", _KAFKA),
    Contender("pika", "with_pika", "bare", _RABBITMQ),
    Contender("aio-pika", "with_aio_pika", "bare", _RABBITMQ),
    Contender("faststream", "with_faststream", "peer", BROKERS, "faststream"),
    Contender("quix", "with_quix", "peer", _KAFKA, "quixstreams", "python3.14"),
    Contender("pyrallel", "with_pyrallel", "peer", _KAFKA, "pyrallel-consumer"),
    Contender("faust", "with_faust", "peer", _KAFKA, "faust-streaming"),
    Contender("rabbitkit", "with_rabbitkit", "peer", _RABBITMQ, "rabbitkit"),
]
