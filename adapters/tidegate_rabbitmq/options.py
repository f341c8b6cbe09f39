"""The adapter's options, checked."""

import copy
import ssl
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

import pika

from tidegate.errors import ConfigError
from tidegate.units import DurationLike, seconds

# A dead worker's ordered queues pass on after about this long, as with Kafka's session timeout.
_HEARTBEAT = 10
_CONNECT_TIMEOUT = 10
# RabbitMQ's names for what pika takes as `ssl_options`.
_TLS_FILES = {"cacertfile", "certfile", "keyfile"}


class Options(NamedTuple):
    parameters: pika.URLParameters
    heartbeat: int
    consumer_timeout: float
    delivery_limit: int
    lanes: int

    @property
    def address(self) -> str:
        return f"{self.parameters.host}:{self.parameters.port}"

    def at_risk(self, deliveries: int) -> bool:
        """Whether a message is halfway to being deleted for its many deliveries."""
        return deliveries >= self.delivery_limit // 2

    def asking_for(self, heartbeat: int) -> Options:
        """With that heartbeat for the broker. The lease and our own wait for the broker stay as they are."""
        parameters = copy.copy(self.parameters)
        parameters.heartbeat = heartbeat
        return self._replace(parameters=parameters)


def check_options(
    url: str,
    context: ssl.SSLContext | None,
    heartbeat: DurationLike | None,
    consumer_timeout: DurationLike | None,
    delivery_limit: int | None,
    lanes: int | None,
) -> Options:
    """An argument wins over the URL's option of the same name. No error repeats a part of the URL."""
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in {"amqp", "amqps"} and parts.port != 0 and "@" not in parts.path
    except ValueError:
        valid = False
    if not valid or "@" in parts.query + parts.fragment:
        raise ConfigError(
            "The RabbitMQ URL must look like amqp://user:password@host:5672/vhost, or start with amqps://. "
            "Percent-encode any of / ? # @ in the password"
        )
    query = {name.strip().lower(): value for name, value in parse_qsl(parts.query)}

    def number(name: str, given: object, default: int, least: int, read: Callable[..., float]) -> float:
        written = query.pop(name, default)
        try:
            value = read(written if given is None else given)
        except (ValueError, TypeError) as error:
            detail = error if read is seconds else "expected a whole number"
            raise ConfigError(f"RabbitMQ option {name}: {detail}") from None
        if value < least:
            raise ConfigError(f"RabbitMQ option {name} must be at least {least}")
        return value

    beat = min(round(number("heartbeat", heartbeat, _HEARTBEAT, 1, seconds)), 0xFFFF)
    timeout = number("consumer_timeout", consumer_timeout, 1800, 1, seconds)
    limit = int(number("delivery_limit", delivery_limit, 20, 2, int))
    pool = int(number("lanes", lanes, 32, 0, int))
    files = {name: query.pop(name) for name in _TLS_FILES & query.keys()}
    try:
        parameters = pika.URLParameters(parts._replace(query=urlencode(query)).geturl())
    except ValueError, TypeError, SyntaxError, AttributeError, OSError:
        raise ConfigError(
            f"The RabbitMQ URL has an unknown or bad option among: {', '.join(query)}"
        ) from None
    if context or files:
        if parts.scheme != "amqps":
            raise ConfigError("TLS options need a URL that starts with amqps://")
        parameters.ssl_options = pika.SSLOptions(context or _context(files), parameters.host)
    parameters.heartbeat = beat
    if "stack_timeout" not in query:
        parameters.stack_timeout = _CONNECT_TIMEOUT
    return Options(parameters, beat, timeout, limit, pool)


def _context(files: dict[str, str]) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=files.get("cacertfile"))
        if "certfile" in files:
            context.load_cert_chain(files["certfile"], files.get("keyfile"))
    except OSError as error:
        raise ConfigError(f"Cannot load the RabbitMQ URL's {' or '.join(sorted(files))}: {error}") from None
    return context
