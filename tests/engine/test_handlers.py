"""Signatures, decoding and what surrounds a handler."""

import asyncio
import contextvars
import functools
import re
import threading
from dataclasses import dataclass
from enum import StrEnum
from types import SimpleNamespace
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from tidegate import App, ConfigError, Context, Message, Router
from tidegate.testing import Harness

from .tools import Order, bodies, reasons, until


class Charge(BaseModel):
    account: str = Field(alias="accountId")
    cents: int


@dataclass
class Point:
    x: int


class Created(BaseModel):
    type: Literal["created"]
    id: int


class Deleted(BaseModel):
    type: Literal["deleted", "erased"]
    id: int


@pytest.mark.parametrize(
    ("annotation", "sent", "expected"),
    [
        (bytes, b"\xff", b"\xff"),
        (bytes, b"", b""),
        (bytes | None, None, None),
        (str, "\ufeffé".encode(), "é"),
        (int, b"7\r\n", 7),
        (Point, b'\xef\xbb\xbf{"x": 1}', Point(1)),
        (Point | None, None, None),
        (list[int], [1, 2], [1, 2]),
        (
            Annotated[Created | Deleted, Field(discriminator="type")],
            {"type": "created", "id": 1},
            Created(type="created", id=1),
        ),
    ],
)
async def test_the_annotation_picks_the_decoding(app, annotation, sent, expected):
    got = []

    @app.handler("in")
    async def handle(body: annotation):
        got.append(body)

    async with Harness(app) as harness:
        await harness.send("in", sent)
    assert got == [expected]


@pytest.mark.parametrize("options", [{}, {"order_by": "body:accountId"}])
@pytest.mark.parametrize("sent", [b"{", b"\xff\xfe", b"", None, b'{"accountId": "secret"}', b"[" * 100_000])
async def test_an_invalid_body_is_parked_whole_and_never_logged(app, sent, options, caplog):
    @app.handler("in", **options)
    async def handle(body: Charge): ...

    async with Harness(app) as harness:
        await harness.send("in", sent)
        assert (bodies(harness.parked), reasons(harness.parked)) == ([sent], ["invalid"])
        assert harness.pending("in") == 0
    assert "parked 1 (invalid)" in caplog.text
    assert "secret" not in caplog.text


async def test_a_plain_function_runs_in_a_thread_with_its_context(app):
    seen = []

    @app.handler("in", tenant="header:tenant")
    def handle(message: Message, ctx: Context):
        app.publish_from_thread("out", message.body)
        seen.append(
            (threading.current_thread() is threading.main_thread(), message.id, ctx.tenant, ctx.attempt)
        )

    async with Harness(app, virtual=False) as harness:
        await harness.send("in", b"x", headers={"tenant": "acme"})
    assert bodies(harness.published("out")) == [b"x"]
    assert seen == [(False, "in:0:0", "acme", 1)]


async def test_plain_functions_that_block_run_side_by_side(app):
    together = threading.Barrier(20, timeout=20)

    @app.handler("in", uses=app.dependency("db", max_concurrency=20, adaptive=False))
    def handle(body: bytes):
        together.wait()

    async with Harness(app, virtual=False) as harness:
        for _ in range(60):
            harness.put("in", b"x")
        await harness.idle()
        assert len(harness.handled) == 60


async def test_lifespans_and_middleware_nest_around_handlers(app):
    events = []

    @app.lifespan
    async def resources():
        events.append("open")
        yield
        events.append("close")

    for name in "ab":

        @app.middleware
        async def wrap(ctx, call_next, name=name):
            events.append(name)
            await call_next()
            events.append(name.upper())

    @app.handler("in")
    async def handle(body: bytes):
        await app.publish("out", Point(2), key=7, headers={"n": 1, "absent": None})
        events.append("handle")

    async with Harness(app) as harness:
        await harness.send("in", b"x")
    assert events == ["open", "a", "b", "handle", "B", "A", "close"]
    assert [(m.body, m.key, list(m.headers)) for m in harness.published("out")] == [
        (b'{"x":2}', b"7", [("n", b"1")])
    ]


async def test_a_context_variable_does_not_reach_the_next_message(app):
    user, seen = contextvars.ContextVar("user", default=None), []

    @app.handler("in", max_concurrency=1)
    async def handle(body: str):
        seen.append(user.get())
        user.set(body)

    async with Harness(app) as harness:
        for name in "abc":
            harness.put("in", name)
        await harness.idle()
    assert seen == [None, None, None]


async def test_event_types_share_their_source_and_its_key_order(app):
    order, router = Order(), Router()
    app.include(router)

    @router.handler("events", route_by="body:type", order_by="body:id")
    async def created(event: Created, ctx: Context):
        with order.running(event.id, 0):
            await asyncio.sleep(1)

    @router.handler("events", route_by="body:type", order_by="body:id")
    async def deleted(event: Deleted):
        with order.running(event.id, 1):
            pass

    async with Harness(app) as harness:
        for kind in ("created", "erased", "renamed"):
            harness.put("events", {"type": kind, "id": 1})
        await harness.idle()
        assert reasons(harness.parked) == ["unrouted"]
    order.check(2)


async def test_routing_by_header_can_skip_the_rest(app):
    @app.handler("events", route_by="header:type", when=["a", "b"], on_unrouted="skip")
    async def handle(body: str): ...

    async with Harness(app) as harness:
        for kind in "abc":
            await harness.send("events", kind, headers={"type": kind})
        assert (bodies(harness.handled), bodies(harness.dropped)) == ([b"a", b"b"], [b"c"])
        assert harness.pending("events") == 0


async def test_a_pattern_picks_up_later_sources(app):
    @app.handler(["audit", re.compile(r"orders\..*")])
    async def handle(body: bytes): ...

    async with Harness(app) as harness:
        for source in ("audit", "orders.eu", "other"):
            harness.broker.append(source, b"x")
        await harness.advance("6s")
        assert sorted(message.source for message in harness.handled) == ["audit", "orders.eu"]


async def test_an_async_decoder_keeps_arrival_order_and_outlasts_its_registry(app):
    order, failures = Order(), iter(range(30))

    async def decode(body):
        if body == b"unknown schema" or (body >= b"5" and next(failures, None) is not None):
            raise ConnectionError
        await asyncio.sleep(1 / (1 + int(body)))
        return {"key": int(body) % 2, "n": int(body)}

    @app.handler("in", decoder=decode, order_by="body:key")
    async def handle(body: dict):
        with order.running(body["key"], body["n"]):
            await asyncio.sleep(0.01)

    async with Harness(app) as harness:
        for body in ["0", "unknown schema", *map(str, range(1, 10)), "not a number"]:
            harness.put("in", body)
        await harness.idle()
        assert reasons(harness.parked) == ["invalid"] * 2
    order.check(10)


async def none(): ...
async def bare(body): ...
async def extra(body: bytes, db): ...
async def backwards(ctx: Context, body: bytes): ...
async def unreadable(body: threading.Thread): ...
async def unresolved(body: Missing): ...  # noqa: F821
async def quoted(body: "Missing"): ...  # noqa: F821, UP037
async def good(body: Charge): ...
async def generator(body: bytes):
    yield


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (none, {}, "first parameter"),
        (bare, {}, "annotate 'body'"),
        (extra, {}, "nothing can be passed for 'db'"),
        (backwards, {}, "body comes first"),
        (unreadable, {}, "cannot be read from JSON"),
        (unresolved, {}, "cannot be resolved"),
        (quoted, {}, "cannot be resolved"),
        (generator, {}, "generator"),
        (good, {"order_by": "body:acount"}, "did you mean 'account'"),
        (good, {"tenant": "tenant"}, "tenant= takes"),
        (good, {"priority": "asap"}, "priority"),
        (good, {"timeout": "soon"}, "timeout: expected a duration"),
        (good, {"batch_size": 10}, r"list\[T\]"),
        (good, {"retry": 3}, "tidegate.Retry"),
        (good, {"when": "a"}, "needs route_by"),
        (good, {"route_by": "key", "when": StrEnum("Kind", "a b")}, "when= takes"),
        (good, {"route_by": "key", "when": {"a": 1}.keys()}, "when= takes"),
        (good, {"route_by": "key", "when": re.compile(r"a.*")}, "when= takes"),
        (good, {"route_by": "key", "when": str.isupper}, "when= takes"),
        (good, {"decoder": "json"}, "decoder= takes a function"),
        (good, {"deadline": "5 mnutes"}, "deadline= takes a duration"),
        (good, {"deadline": 0}, "deadline= takes a duration above zero"),
    ],
)
def test_a_wrong_handler_is_refused_by_name(app, function, options, message):
    with pytest.raises(ConfigError, match=f"Handler '{function.__name__}'.*{message}"):
        app.handler("in", **options)(function)


async def test_names_that_exist_only_for_type_checkers_do_no_harm(app):
    seen = []

    @app.middleware
    async def wrap(ctx: Context, call_next: Missing):  # noqa: F821
        await call_next()

    @app.handler("in")
    async def handle(body: Charge, ctx: Context, db: Missing | None = None) -> Missing:  # noqa: F821
        seen.append((body.cents, ctx.attempt))

    async with Harness(app) as harness:
        await harness.send("in", {"accountId": "a", "cents": 5})
    assert seen == [(5, 1)]


def test_two_handlers_cannot_take_the_same_messages(app):
    assert app.handler("in")(good) is good
    with pytest.raises(ConfigError, match="both read 'in'"):
        app.handler("in")(good)


async def test_an_app_that_cannot_run_says_why():
    for app, message in [(App("memory://"), "No group"), (App(group="g"), "No broker")]:
        with pytest.raises(ConfigError, match="no handlers"):
            await app.run()
        app.handler("in")(good)
        with pytest.raises(ConfigError, match=message):
            await app.run()


async def test_a_middleware_that_forgets_to_await_loses_nothing(app, caplog):
    @app.middleware
    async def wrap(ctx, call_next):
        return call_next()

    app.handler("in")(good)
    async with Harness(app) as harness:
        await harness.send("in", {"accountId": "a", "cents": 1})
        assert (harness.handled, harness.pending("in")) == ([], 1)
    assert "without awaiting it" in caplog.text


def plain_generator(body: bytes):
    yield


def passed_through(function):
    return functools.wraps(function)(lambda body: function(body))


@pytest.mark.parametrize("with_middleware", [False, True])
@pytest.mark.parametrize("function", [generator, plain_generator])
async def test_a_hidden_generator_does_not_finish_its_message(app, caplog, function, with_middleware):
    async def wrap(ctx, call_next):
        await call_next()

    if with_middleware:
        app.middleware(wrap)
    app.handler("in")(passed_through(function))
    # Not the harness, whose own middleware would be there in both cases.
    async with app.running():
        await app.publish("in", b"")
        await until(lambda: "returned a generator" in caplog.text, 10)


async def test_a_routed_handler_orders_by_an_aliased_field(app):
    order = Order()

    @app.handler("in", route_by="header:type", when="charge", order_by="body:account")
    async def handle(body: Charge):
        with order.running(body.account, body.cents):
            await asyncio.sleep(1)

    async with Harness(app) as harness:
        for cents in range(5):
            harness.put("in", {"accountId": "a", "cents": cents}, headers={"type": "charge"})
        await harness.idle()
    order.check(5)


async def test_handlers_whose_models_spell_the_key_differently_share_its_order(app):
    order = Order()

    class Refund(BaseModel):
        account: str = Field(alias="account_number")
        cents: int

    @app.handler("in", route_by="header:type", when="charge", order_by="body:account")
    async def charge(body: Charge):
        with order.running(body.account, body.cents):
            await asyncio.sleep(1)

    @app.handler("in", route_by="header:type", when="refund", order_by="body:account")
    async def refund(body: Refund):
        await charge(body)

    async with Harness(app) as harness:
        for cents in range(6):
            kind, field = ("refund", "account_number") if cents % 2 else ("charge", "accountId")
            harness.put("in", {field: "a", "cents": cents}, headers={"type": kind})
        await harness.idle()
    order.check(6)


class EitherCase(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)
    event_type: Literal["charge"] = "charge"
    account_id: str
    cents: int


class Renamed(BaseModel):
    account_id: str = Field(validation_alias=AliasChoices("payer.id", AliasPath("payer", "id")))
    cents: int


@pydantic.dataclasses.dataclass(config=ConfigDict(alias_generator=to_camel))
class Camel:
    account_id: str
    cents: int


@pytest.mark.parametrize(
    ("model", "spellings"),
    [
        (EitherCase, [{"account_id": "a"}, {"accountId": "a"}]),
        (Renamed, [{"payer.id": "a"}, {"payer": {"id": "a"}}]),
        (Camel, [{"accountId": "a"}]),
        (Renamed | Camel, [{"payer.id": "a"}, {"accountId": "a"}]),
    ],
)
async def test_a_routed_handler_finds_its_key_in_every_spelling_of_its_model(app, model, spellings):
    order = Order()

    @app.handler("in", route_by="header:type", when="charge", order_by="body:account_id")
    async def handle(body: model):
        with order.running(body.account_id, body.cents):
            await asyncio.sleep(1)

    async with Harness(app) as harness:
        for cents, account in enumerate(spellings * 3):
            harness.put("in", account | {"cents": cents}, headers={"type": "charge"})
        await harness.idle()
    order.check(3 * len(spellings))


async def test_a_route_is_found_in_every_spelling_of_its_model(app):
    @app.handler("in", route_by="body:event_type")
    async def handle(body: EitherCase): ...

    async with Harness(app) as harness:
        for by_alias in True, False:
            await harness.send("in", EitherCase(account_id="a", cents=1).model_dump_json(by_alias=by_alias))
    assert (len(harness.handled), harness.parked) == (2, [])


def test_a_routed_handler_cannot_select_a_property(app):
    class Transfer(Charge):
        @property
        def ledger(self):
            return self.account[:2]

        @pydantic.computed_field
        def sent(self) -> str:
            return self.account

    async def handle(body: Transfer): ...

    app.handler("plain", order_by="body:ledger")(handle)
    app.handler("computed", route_by="header:type", order_by="body:sent")(handle)
    with pytest.raises(ConfigError, match="'ledger' is not a field of the JSON"):
        app.handler("routed", route_by="header:type", order_by="body:ledger")(handle)


async def test_a_stop_during_start_up_ends_it(app):
    @app.lifespan
    async def never_ready():
        app.stop()
        await asyncio.Event().wait()
        yield

    app.handler("in")(good)
    await asyncio.wait_for(app.run(), 20)
    assert app.engine is None


def test_a_plain_def_can_stop_the_app(app):
    @app.handler("in")
    def last(body: bytes):
        app.stop()

    async def main():
        await app.publish("in", "done")
        await app.run()

    # Debug mode refuses what only the loop's own thread may do. The thread is for a run that never ends.
    running = threading.Thread(target=lambda: asyncio.run(main(), debug=True), daemon=True)
    running.start()
    running.join(20)
    assert not running.is_alive()
    app.stop()


async def test_a_pattern_that_matches_nothing_yet_is_reported_once(app, caplog):
    caplog.set_level("INFO", "tidegate")
    for kind in "opened", "closed":

        @app.handler(re.compile(r"orders\..+"), route_by="header:type", when=kind, name=kind)
        async def handle(body: bytes): ...

    assert (await app.examine()).unmatched == [r"orders\..+"]
    async with app.running():
        assert "Running no source yet in group" in caplog.text


async def test_a_decoder_that_is_cancelled_from_elsewhere_is_tried_again(app):
    errors = [asyncio.CancelledError()]

    async def decode(body):
        if errors:
            raise errors.pop()
        return {"id": 1}

    @app.handler("in", decoder=decode, order_by="body:id")
    async def handle(body): ...

    async with Harness(app) as harness:
        harness.put("in", b"")
        await until(lambda: harness.handled, 5)


async def test_a_context_variable_that_cannot_be_compared_costs_no_permit(app):
    class Array:
        def __eq__(self, other):
            raise ValueError("the truth value of an array is ambiguous")

        __hash__ = None

    weights = contextvars.ContextVar("weights")
    weights.set(Array())

    @app.handler("in", max_concurrency=1)
    async def handle(body: bytes):
        weights.set(Array())

    async with Harness(app) as harness:
        for _ in range(3):
            harness.put("in", b"")
        await until(lambda: len(harness.handled) == 3, 5)


async def test_a_body_that_cannot_be_published_names_the_type_at_fault(app):
    with pytest.raises(ConfigError, match=r"dict holds a types\.SimpleNamespace") as caught:
        await app.publish("out", {"rows": [SimpleNamespace(password="hunter2")]})
    assert "hunter2" not in str(caught.value)
