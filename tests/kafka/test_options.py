"""The URL and the options. No broker."""

import ssl
from datetime import UTC, datetime

import pytest

from tidegate.errors import ConfigError
from tidegate_kafka import Kafka
from tidegate_kafka.options import parse
from tidegate_kafka.topics import without_side_topics


def test_a_url_names_servers_credentials_and_options():
    url = " KAFKA://me:p%40s,s@one, two:9093,[::1]:9094/?SASL_Mechanism=scram-sha-512&session_timeout=30s\r\n"
    servers, options = parse(url, {})
    assert servers == [("one", 9092), ("two", 9093), ("::1", 9094)]
    assert options.session_timeout == 30
    connection = options.for_connection()
    assert (connection["sasl_plain_username"], connection["sasl_plain_password"]) == ("me", "p@s,s")
    assert (connection["security_protocol"], connection["sasl_mechanism"]) == ("SASL_SSL", "SCRAM-SHA-512")
    assert connection["ssl_context"].verify_mode == ssl.CERT_REQUIRED
    assert connection["ssl_context"].check_hostname
    assert "p@s" not in repr(options) + repr(Kafka(url))


def test_keywords_win_and_take_aiokafkas_names():
    _, options = parse("kafka://host?session_timeout=30s&client_id=a", {"session_timeout_ms": 7000})
    assert (options.session_timeout, options.client_id) == (7, "a")


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("Latest ", "latest"),
        ("2027-01-04T12:00:00+01:00", 1799060400),
        ("2027-01-04t11:00z", 1799060400),
        ("1799060400", 1799060400),
    ],
)
def test_start_from_takes_words_and_times(given, meant):
    assert parse(f"kafka://host?start_from={given}", {})[1].start_from == meant
    assert (
        parse("kafka://host", {"start_from": datetime(2027, 1, 4, 11, tzinfo=UTC)})[1].start_from
        == 1799060400
    )


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        ("kafka://", {}, "must look like"),
        ("kafka://me:secret@host:port", {}, "must look like"),
        ("kafka://me:secret@host:99999", {}, "must look like"),
        ("kafka://me:1?secret=x@host", {}, "percent-encoded"),
        ("kafka://me:secret@host", {}, "Set sasl_mechanism"),
        ("kafka://me@host?sasl_mechanism=plain", {}, "needs a user and a password"),
        ("kafka://host?sesion_timeout=5", {}, "Did you mean session_timeout"),
        ("kafka://host", {"enable_auto_commit": True}, "enable_auto_commit cannot be set"),
        ("kafka://host?sasl_plain_password=top&secret99", {}, "Percent-encode any &"),
        ("kafka://host?SASL_plain_password=top&secret=99&client_id=a", {}, "Percent-encode any &"),
        ("kafka://host?start_from=20260101", {}, "Write a date as 2026-01-01"),
        ("kafka://host", {"start_from": 20260101}, "Write a date as 2026-01-01"),
        ("kafka://host?acks=1", {}, "acks cannot be set"),
        ("kafka://host", {"start_from": "yesterday"}, "start_from is not valid"),
        ("kafka://host", {"session_timeout_ms": "soon"}, "session_timeout is not valid"),
        ("kafka://host", {"sasl_plain_password": ["secret"]}, "sasl_plain_password is not valid"),
        ("kafka://host?security_protocol=plaintext&ssl_cafile=ca.pem", {}, "need the security_protocol"),
        ("kafka://host?request_timeout=1000h", {}, "request_timeout is not valid"),
        ("kafka://host?heartbeat_interval=9s", {}, "a third of session_timeout"),
    ],
)
def test_a_bad_setting_gets_one_error_with_no_secret(url, options, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        Kafka(url, **options)
    assert "secret" not in str(raised.value)
    assert raised.value.__context__ is None or raised.value.__suppress_context__


def test_gssapi_without_its_library_says_what_to_install(monkeypatch):
    monkeypatch.setattr("aiokafka.conn.gssapi", None)
    with pytest.raises(ConfigError, match="pip install gssapi"):
        Kafka("kafka://host?sasl_mechanism=GSSAPI")


async def test_a_bad_group_or_certificate_is_refused_before_any_connection(tmp_path):
    with pytest.raises(ConfigError, match="a group's name"):
        await Kafka("kafka://host.invalid").connect("two words")
    with pytest.raises(ConfigError, match="Cannot load ssl_cafile"):
        await Kafka("kafka://host.invalid", ssl_cafile=str(tmp_path / "none.pem")).connect("group")


def test_only_real_side_topics_are_hidden():
    users = ["orders", "orders.eu.state", "flights.late.delay", "trucks.fleet"]
    sides = [
        f"orders.billing.{purpose}" for purpose in ("delay", "parked", "costly", "state", "replay.fix.delay")
    ]
    assert without_side_topics([*users, *sides, "tidegate.billing.fleet"]) == sorted(users)
