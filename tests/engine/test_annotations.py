"""Handlers whose annotations are deferred, aliased or imported lazily."""

from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

import pytest
from pydantic import BaseModel, Field
lazy from absent_models import Absent

from tidegate import ConfigError, Context, Message
from tidegate.testing import Harness

from .tools import reasons


class Refund(BaseModel):
    payer: Annotated[Account, Field(alias="from")]


class Transfer(BaseModel):
    payer: Account


class Account(BaseModel):
    id: int


@dataclass
class Envelope[T]:
    kind: Literal["sent"]
    content: T


class Page[T](TypedDict):
    content: T


@dataclass
class Unfinished:
    id: int
    db: Missing | None = None  # noqa: F821


class UnfinishedModel(BaseModel):
    db: Missing  # noqa: F821


type Raw = bytes
type Payload = Raw
type Same[T] = T
type Maybe[T] = T | None
type Second[A, B] = Annotated[B, "a note"]
type Many[T] = list[T]
type Accounts = Many[Account]
type Lost = Missing  # noqa: F821

JSON = b'{"id": 1}'


@pytest.mark.parametrize(
    ("annotation", "options", "sent", "expected"),
    [
        (Payload, {}, b"\xff", b"\xff"),
        (Maybe[Raw], {}, b"\xff", b"\xff"),
        (Second[int, str], {}, b"text", "text"),
        (Accounts, {"batch_size": 2}, JSON, [Account(id=1)]),
        (Many[Payload], {"batch_size": 2}, JSON, [JSON]),
        (Unfinished, {"decoder": lambda _: Unfinished(1), "order_by": "body:id"}, JSON, Unfinished(1)),
    ],
)
async def test_an_annotation_decodes_as_what_it_stands_for(app, annotation, options, sent, expected):
    got = []

    @app.handler("in", **options)
    async def handle(body: annotation):
        got.append(body)

    async with Harness(app) as harness:
        await harness.send("in", sent)
        await harness.advance("1s")
    assert got == [expected]


async def test_the_message_and_the_context_may_be_aliased(app):
    seen = []

    @app.handler("in")
    async def handle(message: Same[Message], ctx: Maybe[Context]):
        seen.append((message.body, ctx.attempt))

    async with Harness(app) as harness:
        await harness.send("in", b"x")
    assert seen == [(b"x", 1)]


@pytest.mark.parametrize("annotation", [lambda: Absent, lambda: Lost | None, lambda: pytest.Missing])
def test_the_annotation_of_a_parameter_with_a_default_need_not_resolve(app, annotation):
    @app.handler("in")
    async def handle(body: bytes, ctx: Context, db: annotation() = None): ...

    assert app.handlers[0].context_name == "ctx"


@pytest.mark.parametrize(
    ("annotation", "options", "message"),
    [
        (lambda: Absent, {}, "'body' cannot be resolved: No module named 'absent_models'"),
        (lambda: "Absent", {}, "'body' cannot be resolved: No module named 'absent_models'"),
        (lambda: "an account", {}, "'body' cannot be resolved"),
        (lambda: Lost, {}, "Lost cannot be resolved: name 'Missing'"),
        (lambda: list[Lost], {"batch_size": 2}, "Lost cannot be resolved: name 'Missing'"),
        (lambda: Unfinished, {}, "names 'Missing', which is not defined"),
        (lambda: UnfinishedModel | None, {}, "names 'Missing', which is not defined"),
        (lambda: Same[Context], {}, "body comes first"),
        (lambda: Maybe[Account], {"order_by": "body:idd"}, "did you mean 'id'"),
        (lambda: Envelope[int], {"order_by": "body:knd"}, "did you mean 'kind'"),
        (lambda: Page[int], {"order_by": "body:contnt"}, "did you mean 'content'"),
        (lambda: Transfer, {"order_by": "body:payer.idd"}, "did you mean 'id'"),
    ],
)
def test_a_wrong_annotation_is_refused_by_name(app, annotation, options, message):
    async def handle(body: annotation()): ...

    with pytest.raises(ConfigError, match=f"Handler 'handle'.*{message}"):
        app.handler("in", **options)(handle)


async def test_a_generic_dataclass_is_routed_by_its_literal(app):
    @app.handler("in", route_by="body:kind")
    async def handle(body: Envelope[int]): ...

    async with Harness(app) as harness:
        for kind in ("sent", "other"):
            await harness.send("in", {"kind": kind, "content": 1})
        assert (len(harness.handled), reasons(harness.parked)) == (1, ["unrouted"])


async def test_a_selector_finds_an_aliased_field_whose_type_is_defined_later(app):
    tenants = []

    @app.handler("in", route_by="header:type", when="refund", tenant="body:payer.id")
    async def handle(body: Refund, ctx: Context):
        tenants.append(ctx.tenant)

    async with Harness(app) as harness:
        await harness.send("in", {"from": {"id": 7}}, headers={"type": "refund"})
    assert tenants == ["7"]
