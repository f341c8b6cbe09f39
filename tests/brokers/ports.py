"""Loopback ports for servers that may be restarted."""

import random
import socket

from .errors import BrokerFailed

HOST = "127.0.0.1"

# Below the range the kernel gives to outgoing connections (from 32768 on Linux), so that no client
# takes a server's port while it is down. Shuffled, so that simultaneous runs rarely pick the same one.
_candidates = iter(random.SystemRandom().sample(range(15_000, 32_000), 17_000))


def free_port() -> int:
    """Return a port that is free now, and never the same one twice."""
    for port in _candidates:
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        return port
    raise BrokerFailed("No free port is left on the loopback interface.")


def is_listening(port: int, host: str = HOST, timeout: float = 1) -> bool:
    try:
        socket.create_connection((host, port), timeout).close()
    except OSError:
        return False
    return True
