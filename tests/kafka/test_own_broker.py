"""What needs a broker with settings of its own: TLS, SASL, ACLs, compaction, short sessions and a crash."""

import asyncio
import base64
import json
import logging
import os
import signal
import subprocess
import time
from contextlib import aclosing

import pytest
from aiokafka.abc import AbstractTokenProvider
from aiokafka.protocol.admin import CreateAclsRequest

from tests.brokers import NativeKafka
from tests.brokers.ports import HOST, free_port
from tests.contract.support import FAILED, bodies, numbered
from tests.rigs import Record, RecordingSink, eventually
from tidegate.broker import Source
from tidegate.errors import BrokerError
from tidegate.reasons import Reason
from tidegate_kafka import Kafka

from .support import commits_reach, committed, consumer, side, start

pytestmark = pytest.mark.kafka

PASSWORD = "correct-horse"
SCRAM = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
SHORT_SESSION = 2
EVERYTHING, WRITE, DESCRIBE_CONFIGS = 2, 4, 10


@pytest.fixture(scope="module")
def server():
    users = [f"--add-scram=SCRAM-SHA-{bits}=[name=worker,password={PASSWORD}]" for bits in (256, 512)]
    broker = NativeKafka(format_args=users)
    broker.secure_port = free_port()
    broker.certificate, key, both = (broker.folder / name for name in ("ca.pem", "key.pem", "both.pem"))
    request = f"req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:{HOST}"
    subprocess.run(
        ["openssl", *request.split(), "-keyout", key, "-out", broker.certificate],
        check=True,
        capture_output=True,
    )
    both.write_text(key.read_text() + broker.certificate.read_text())
    ports = {"PLAINTEXT": broker.port, "CONTROLLER": broker.controller_port, "SASL_SSL": broker.secure_port}
    broker.settings |= {
        "listeners": ",".join(f"{name}://{HOST}:{port}" for name, port in ports.items()),
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL",
        "sasl.enabled.mechanisms": "SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
        "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": (
            "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required "
            'unsecuredLoginStringClaim_sub="broker";'
        ),
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": SCRAM,
        "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": SCRAM,
        "listener.name.sasl_ssl.scram-sha-256.connections.max.reauth.ms": SHORT_SESSION * 1000,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": "true",
        "super.users": "User:ANONYMOUS",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": both,
        "log.cleaner.backoff.ms": 100,
        "group.min.session.timeout.ms": 1000,
        "offset.metadata.max.bytes": 100,
        # After a crash, the broker waits this long for its own earlier self to be declared dead.
        "broker.session.timeout.ms": 3000,
        "broker.heartbeat.interval.ms": 300,
    }
    with broker:
        yield broker


@pytest.fixture
def kafka_url(server):
    return server.url


def secure_url(server, password=PASSWORD, mechanism="scram-sha-512"):
    query = f"sasl_mechanism={mechanism}&ssl_cafile={server.certificate}"
    return f"kafka://worker:{password}@{HOST}:{server.secure_port}?{query}"


async def test_everything_works_over_tls_and_scram_and_nothing_private_is_logged(rig, server, caplog):
    source = await rig.source()
    caplog.set_level(logging.DEBUG)
    broker = rig.broker(secure_url(server))
    await broker.connect(rig.group)
    sink = await rig.subscribe(broker, source)
    await broker.publish(source, b"payload", None, [])
    (message,) = await sink.received(1)
    await sink.assignment.delay(message, FAILED, 0)
    sink.settle(*await sink.received(2))
    await commits_reach(rig, source, 1)
    assert sink.bodies == [b"payload"] * 2
    assert PASSWORD not in caplog.text
    assert "payload" not in caplog.text


async def test_each_failure_to_connect_names_its_cause(rig, server):
    for url, cause in [
        (secure_url(server, "wrong-horse"), "SCRAM-SHA-512 authentication failed"),
        (secure_url(server, mechanism="plain"), "does not offer PLAIN"),
        (secure_url(server).partition("&")[0], "certificate is not trusted"),
        (f"kafka://{HOST}:{server.secure_port}", "security_protocol is PLAINTEXT"),
    ]:
        with pytest.raises(BrokerError, match=cause) as raised:
            await rig.broker(url).connect(rig.group)
        assert "horse" not in str(raised.value)


async def test_a_login_that_has_expired_fails_no_request(rig, server):
    broker = rig.broker(f"{secure_url(server, mechanism='scram-sha-256')}&metadata_max_age=60")
    await broker.connect(rig.group)
    await asyncio.sleep(SHORT_SESSION + 0.1)
    await broker.inspect(Source(rig.name()))
    assert broker.connected


class Tokens(AbstractTokenProvider):
    """Unsigned tokens, which a broker takes until it is given a validator."""

    down = False

    async def token(self):
        if self.down:
            raise LookupError(PASSWORD)
        parts = {"alg": "none"}, {"sub": "worker", "exp": int(time.time()) + 600}
        return "".join(
            base64.urlsafe_b64encode(json.dumps(each).encode()).decode().rstrip("=") + "." for each in parts
        )


async def test_a_token_provider_that_raises_fails_a_publish_and_not_the_next(rig, server):
    source, tokens = await rig.source(), Tokens()
    url = f"kafka://{HOST}:{server.secure_port}?sasl_mechanism=OAUTHBEARER&ssl_cafile={server.certificate}"
    broker = Kafka(url, sasl_oauth_token_provider=tokens, request_timeout=2)
    await broker.connect(rig.group)
    try:
        async with asyncio.timeout(15):
            tokens.down = True
            with pytest.raises(BrokerError, match=r"raised LookupError$"):
                await broker.publish(source, b"first", None, [])
            tokens.down = False
            await broker.publish(source, b"second", None, [])
    finally:
        await broker.close()


async def allow(rig, user, topic, operation=EVERYTHING):
    """A topic is open to everyone until it is opened to someone."""
    a_topic, literal, allowed = 2, 3, 3
    request = CreateAclsRequest(a_topic, topic, literal, f"User:{user}", "*", operation, allowed)
    reply = await rig.admin._send_request(request)
    assert [code for code, _ in reply.creation_responses] == [0]


async def test_latest_skips_the_old_records_of_a_topic_that_is_opened_late(rig, server):
    source = await rig.source()
    await rig.produce(source, [b"old"])
    broker = rig.broker(f"{secure_url(server)}&start_from=latest")
    await broker.connect(rig.group)
    await allow(rig, "another", source)

    async def hidden():
        return source not in await broker.sources()

    await eventually(hidden)
    sink = await rig.subscribe(broker, source)
    assert "AUTHORIZATION" in sink.troubles[Reason.MISSING_SOURCE]
    await allow(rig, "worker", source)
    await sink.owning()
    await rig.produce(source, [b"new"])
    await sink.saw(b"new")
    assert sink.bodies == [b"new"]


async def test_a_missing_permission_is_not_waited_for(rig, server):
    source = await rig.source()
    broker = rig.broker(secure_url(server))
    await broker.connect(rig.group)
    await allow(rig, "another", side(rig, source, "parked"))

    async def denied():
        try:
            await broker.inspect(Source(source))
        except BrokerError:
            return True

    await eventually(denied)
    async with asyncio.timeout(10):
        with pytest.raises(BrokerError, match="AUTHORIZATION"):
            await rig.subscribe(broker, source)


async def test_a_fleet_topic_that_may_not_be_read_is_reported(rig, server, caplog):
    caplog.set_level(logging.INFO)
    fleet = f"tidegate.{rig.group}.fleet"
    broker = rig.broker(secure_url(server))
    await broker.connect(rig.group)
    async with aclosing(broker.listen()) as listener, asyncio.TaskGroup() as tasks:
        assert await anext(listener) == ("", None)
        for operation in WRITE, DESCRIBE_CONFIGS:
            await allow(rig, "worker", fleet, operation)
        heard = tasks.create_task(listen_until(listener, "last"))

        async def reported():
            await broker.broadcast("order", b"", keep=False)
            return "No new order is heard" in caplog.text

        await eventually(reported)
        with pytest.raises(BrokerError, match="AUTHORIZATION"):
            await anext(broker.listen())
        await allow(rig, "worker", fleet)
        await broker.broadcast("last", b"", keep=False)
        await heard
    assert (caplog.text.count("No new order"), caplog.text.count("Orders are heard again")) == (1, 1)


async def listen_until(listener, last):
    while (await anext(listener))[0] != last:
        pass


async def test_a_broker_that_is_frozen_at_the_first_contact_is_waited_for(rig, server):
    broker = rig.broker(f"{server.url}?request_timeout=1")
    os.killpg(server.pid, signal.SIGSTOP)
    try:
        connecting = asyncio.ensure_future(broker.connect(rig.group))
        await asyncio.wait([connecting], timeout=1.5)
    finally:
        os.killpg(server.pid, signal.SIGCONT)
    await connecting


async def test_gaps_from_compaction_are_committed_past_and_counted_in_a_lane(rig):
    compact = {"cleanup.policy": "compact", "segment.ms": "1", "min.cleanable.dirty.ratio": "0"}
    source = await rig.source(config=compact)
    await rig.produce(source, [Record(body, body) for body in numbered(4)])
    early = RecordingSink()
    await rig.subscribe(await rig.connect(rig.new_group()), source, early)
    await early.received(4)
    assert early.assignment.set_aside(b"lane", early.messages)
    for key in b"0", b"3", b"last":
        await asyncio.sleep(0.01)  # A record starts a new segment only if it is later than the last one.
        await rig.produce(source, [Record(b"new", key)])

    async def compacted():
        async with consumer(rig, source, auto_offset_reset="earliest") as reader:
            return [(await reader.getone()).offset for _ in range(5)] == [1, 2, 4, 5, 6]

    await eventually(compacted)
    sink = await start(rig, source, settle=True)
    await commits_reach(rig, source, 7)
    assert [each.offset for each in sink.messages] == [1, 2, 4, 5, 6]

    early.assignment.recall(b"lane", 4)
    await early.until(lambda: not early.assignment.lanes)
    assert (bodies(early.recalled[b"lane"]), early.lost) == ([b"1", b"2"], 2)


async def test_a_paused_or_full_worker_outlasts_its_session(rig):
    sinks = []
    for read_ahead in 0, 1:
        source = await rig.source()
        await rig.produce(source, numbered(3))
        sinks.append(await start(rig, source, "session_timeout=3s", read_ahead=read_ahead))
    first = await sinks[1].owning()
    since = time.monotonic()
    await eventually(lambda: first.lease > since + 2 * 3)
    for sink in sinks:
        sink.subscription.resize(10)
        assert bodies(await sink.received(3)) == numbered(3)
        assert sink.revocations == []


async def test_a_broker_with_little_room_for_metadata_still_keeps_the_state(rig):
    source = await rig.source()
    await rig.produce(source, numbered(3))
    first = await start(rig, source)
    first.settle((await first.received(3))[1])
    await first.broker.close()
    assert (await committed(rig, source)).metadata.startswith("tidegate:1@")
    assert bodies(await (await start(rig, source)).received(2)) == [b"0", b"2"]


async def test_a_broker_crash_is_reported_and_outlived(rig, server):
    source = await rig.source()
    await rig.produce(source, numbered(2))
    sink = await start(rig, source)
    listener = sink.broker.listen()
    assert await anext(listener) == ("", None)
    heard = asyncio.ensure_future(anext(listener))
    held = await sink.received(2)

    await asyncio.to_thread(server.kill)
    await sink.until(lambda: Reason.DISCONNECTED in sink.troubles and not sink.broker.connected)
    sink.settle(held[0])
    with pytest.raises(BrokerError, match="Connection refused"):
        await sink.assignment.remember(held[1], FAILED)
    await asyncio.to_thread(server.start)

    await sink.until(lambda: sink.broker.connected and not sink.troubles)
    await sink.broker.publish(source, b"after", None, [])
    await sink.broker.broadcast("order", b"after", keep=False)
    await sink.saw(b"after")
    assert await heard == ("order", b"after")
    await listener.aclose()
    await sink.until(lambda: sink.assignment.lease > time.monotonic() + 7, "a fresh lease")
    await commits_reach(rig, source, 1)
    assert (sink.bodies, sink.revocations) == ([b"0", b"1", b"after"], [])
