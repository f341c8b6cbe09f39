"""The URL and the options of the adapter, checked and merged."""

import difflib
import itertools
import math
import re
import ssl
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from aiokafka import conn
from aiokafka.abc import AbstractTokenProvider
from aiokafka.helpers import create_ssl_context
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, ValidationError

from tidegate.errors import ConfigError
from tidegate.units import Duration, PositiveDuration

Address = tuple[str, int]

_DEFAULT_PORT = 9092
# The protocol has 31 bits for milliseconds, which is nearly 25 days.
_Timeout = Annotated[PositiveDuration, Field(le=24 * 86400)]
# In 1973. Below it is every date that is written as one number, such as 20260101.
_LEAST_SECONDS = 1e8
_ADDRESS = re.compile(r"(?:\[(?P<v6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d{1,5}))?")
_SECONDS_IN_MS = {f"{name}_ms": name for name in ("session_timeout", "rebalance_timeout", "request_timeout")}
_SECONDS_IN_MS |= {"heartbeat_interval_ms": "heartbeat_interval", "metadata_max_age_ms": "metadata_max_age"}
_REFUSED = {
    name: why
    for why, names in {
        "give the servers in the URL": "bootstrap_servers",
        "the App names the group": "group_id",
        "use start_from": "auto_offset_reset",
        "Tidegate commits only what is settled": "enable_auto_commit auto_commit_interval_ms",
        "every write waits for all in-sync replicas": "acks",
        "one refused record would block an idempotent producer": "enable_idempotence transactional_id",
        "give the handler a decoder": "key_deserializer value_deserializer",
        "publish takes bytes": "key_serializer value_serializer",
        "Tidegate has its own cooperative assignor": "partition_assignment_strategy",
        "a paused or busy worker is never evicted": "max_poll_interval_ms",
        "Tidegate sizes its own fetches and batches": "max_poll_records fetch_min_bytes fetch_max_bytes "
        "fetch_max_wait_ms max_partition_fetch_bytes max_request_size max_batch_size linger_ms",
        "checksums are always checked": "check_crcs",
    }.items()
    for name in names.split()
}


def _start(value: object) -> object:
    if isinstance(value, str):
        if (text := value.strip()).lower() in {"earliest", "latest"}:
            return text.lower()
        try:
            value = float(text) if re.fullmatch(r"[\d.]+", text) else datetime.fromisoformat(text.upper())
        except ValueError:
            value = None
    if isinstance(value, int | float) and 0 < value < _LEAST_SECONDS:
        raise ValueError(
            "a number is seconds since 1970, and this one is too small. Write a date as 2026-01-01"
        )
    if isinstance(value, datetime):
        value = value.timestamp()
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e11:
        raise ValueError("expected 'earliest', 'latest', a datetime, an ISO time or seconds since 1970")
    return value


_UPPER = BeforeValidator(lambda value: value.strip().upper() if isinstance(value, str) else value)
_LOWER = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)

    start_from: Annotated[Literal["earliest", "latest"] | float, BeforeValidator(_start)] = "earliest"
    session_timeout: _Timeout = 10.0
    # A handover takes two heartbeats, and each costs under 0.1% of a core at this pace.
    heartbeat_interval: PositiveDuration = 0.3
    rebalance_timeout: _Timeout = 30.0
    drain_timeout: Duration = 10.0
    request_timeout: _Timeout = 10.0
    metadata_max_age: PositiveDuration = 3.0
    replication_factor: int | None = Field(None, ge=1, le=100)
    partitions: int | None = Field(None, ge=1, le=100_000)
    group_instance_id: str | None = Field(None, pattern=r"^[A-Za-z0-9._-]{1,249}$")
    isolation_level: Annotated[Literal["read_committed", "read_uncommitted"], _LOWER] = "read_committed"
    compression_type: Annotated[Literal["gzip", "snappy", "lz4", "zstd"] | None, _LOWER] = None

    client_id: str = "tidegate"
    # Under the four minutes after which some load balancers drop a connection without a word.
    connections_max_idle_ms: int = Field(180_000, ge=1000)
    security_protocol: Annotated[Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] | None, _UPPER] = (
        None
    )
    ssl_context: ssl.SSLContext | None = None
    ssl_cafile: str | None = None
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    sasl_mechanism: Annotated[
        Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "GSSAPI", "OAUTHBEARER"] | None, _UPPER
    ] = None
    sasl_plain_username: str | None = None
    sasl_plain_password: SecretStr | None = None
    sasl_kerberos_service_name: str = "kafka"
    sasl_kerberos_domain_name: str | None = None
    sasl_oauth_token_provider: AbstractTokenProvider | None = None

    def for_connection(self) -> dict[str, Any]:
        """The arguments of aiokafka's `create_conn`. Reads the certificate files."""
        files = {"cafile": self.ssl_cafile, "certfile": self.ssl_certfile, "keyfile": self.ssl_keyfile}
        context = self.ssl_context
        if context is None and self._protocol().endswith("SSL"):
            try:
                context = create_ssl_context(**files)
            except OSError as error:
                named = ", ".join(f"ssl_{name}={path!r}" for name, path in files.items() if path)
                raise ConfigError(f"Cannot load {named}: {error.strerror}") from None
        password = self.sasl_plain_password
        return {
            **{name: value for name, value in self if name.startswith("sasl_")},
            "sasl_plain_password": None if password is None else password.get_secret_value(),
            "client_id": self.client_id,
            "max_idle_ms": self.connections_max_idle_ms,
            "security_protocol": self._protocol(),
            "ssl_context": context,
        }

    def _protocol(self) -> str:
        if self.security_protocol:
            return self.security_protocol
        # Credentials travel in the clear only for someone who asks for that by name.
        if self.sasl_mechanism:
            return "SASL_SSL"
        return "SSL" if self._has_tls_options() else "PLAINTEXT"

    def _has_tls_options(self) -> bool:
        return any(value for name, value in self if name.startswith("ssl_"))

    def _conflict(self) -> str | None:
        protocol, mechanism = self._protocol(), self.sasl_mechanism or ""
        credentials = self.sasl_plain_username, self.sasl_plain_password
        if not mechanism and (protocol.startswith("SASL") or any(credentials)):
            return "Set sasl_mechanism, such as SCRAM-SHA-512 or PLAIN"
        if mechanism and not protocol.startswith("SASL"):
            return "sasl_mechanism needs the security_protocol SASL_SSL or SASL_PLAINTEXT"
        if mechanism.startswith(("PLAIN", "SCRAM")) and not all(credentials):
            return f"{mechanism} needs a user and a password"
        if mechanism == "OAUTHBEARER" and self.sasl_oauth_token_provider is None:
            return "OAUTHBEARER needs sasl_oauth_token_provider"
        if mechanism == "GSSAPI" and conn.gssapi is None:
            return "GSSAPI needs the gssapi package. Install it with: pip install gssapi"
        if self._has_tls_options() and not protocol.endswith("SSL"):
            return "The ssl_ options need the security_protocol SSL or SASL_SSL"
        if self.heartbeat_interval > self.session_timeout / 3:
            return "heartbeat_interval must be at most a third of session_timeout"
        return None


def parse(url: str, given: Mapping[str, object]) -> tuple[list[Address], Options]:
    """Keyword options win over the URL's. No error repeats a value: it may be part of a password."""
    servers, found = _split(url)
    try:
        options = Options.model_validate(_rename(found) | _rename(given))
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        raise ConfigError(f"The Kafka option {first['loc'][0]} is not valid: {problem}") from None
    if conflict := options._conflict():
        raise ConfigError(conflict)
    return servers, options


def _split(url: str) -> tuple[list[Address], dict[str, object]]:
    scheme, _, rest = url.strip().removeprefix("\ufeff").partition("://")
    rest, _, query = rest.partition("?")
    credentials, at, hosts = rest.rpartition("@")
    matches = [_ADDRESS.fullmatch(host.strip()) for host in hosts.removesuffix("/").split(",")]
    servers = [(each["v6"] or each["host"], int(each["port"] or _DEFAULT_PORT)) for each in matches if each]
    if (
        scheme.lower() != "kafka"
        or len(servers) < len(matches)
        or not all(0 < port < 1 << 16 for _, port in servers)
        or "@" in query
    ):
        raise ConfigError(
            "The Kafka URL must look like kafka://[user:password@]host:9092[,host:9092][?option=value], "
            "with any ? or @ in a password or value percent-encoded"
        )
    # A plus is a time zone's sign more often than a space.
    pairs = parse_qsl(query.replace("+", "%2B"), keep_blank_values=True)
    found: dict[str, object] = {name.strip().lower(): value.strip() for name, value in pairs}
    names = [name.strip().lower() for name, _ in pairs]
    after_password = itertools.dropwhile(lambda name: name != "sasl_plain_password", names)
    if set(after_password).difference(Options.model_fields, _SECONDS_IN_MS):
        raise ConfigError(
            "The Kafka URL has an unknown option after sasl_plain_password. Percent-encode any & in it"
        )
    if at:
        user, _, password = credentials.partition(":")
        found |= {"sasl_plain_username": unquote(user), "sasl_plain_password": unquote(password)}
    return servers, found


def _rename(given: Mapping[str, Any]) -> dict[str, object]:
    """Take aiokafka's names for durations, and refuse what is unknown or unsafe."""
    renamed: dict[str, object] = {}
    for name, value in given.items():
        if name in _REFUSED:
            raise ConfigError(f"The Kafka option {name} cannot be set: {_REFUSED[name]}")
        if name in _SECONDS_IN_MS:
            number = re.fullmatch(r"\d+(\.\d*)?", str(value))
            renamed[_SECONDS_IN_MS[name]] = float(value) / 1000 if number else math.nan
        elif name in Options.model_fields:
            renamed[name] = value
        else:
            close = difflib.get_close_matches(name, Options.model_fields, n=1)
            hint = f". Did you mean {close[0]}?" if close else ""
            raise ConfigError(f"Unknown Kafka option {name!r}{hint}")
    return renamed
