"""What a selector finds in a body, and the paths that are refused."""

import json
from dataclasses import dataclass
from decimal import Decimal, localcontext
from typing import Annotated, Final, Literal, NamedTuple, NewType, NotRequired, TypedDict

import pytest
from pydantic import (
    AliasGenerator,
    AliasPath,
    BaseModel,
    Field,
    JsonValue,
    RootModel,
    create_model,
    with_config,
)
from pydantic.alias_generators import to_camel

from tidegate import ConfigError, Context
from tidegate.testing import Harness

from .tools import reasons

ROUTED = {"route_by": "header:type"}


def model(name="Body", /, **fields):
    return create_model(name, **fields)


Item = model("Item", id=(int, Field(alias="itemId")))
Charge = model("Charge", account=(int, Field(alias="accountId")))
Refund = model("Refund", payer=(int, Field(alias="accountId")))
Closed = model("Closed", account=int)
Ping = model("Ping", type=Literal["ping"])


class Pair(NamedTuple):
    left: int
    right: int


class Derived(BaseModel):
    number: int

    @property
    def account(self):
        return self.number

    def key(self):
        return self.number


@dataclass
class Envelope[T]:
    content: T


@dataclass
class Sealed:
    item: Final[Item]


@with_config(alias_generator=to_camel)
class Camel(TypedDict):
    account_id: int
    payer: NotRequired[Annotated[int, Field(alias="from")]]


@with_config(alias_generator=AliasGenerator(validation_alias=to_camel))
@dataclass
class Transfer:
    account_id: int = 0
    payer: int = Field(0, alias="from")


async def found(app, annotation, selector, sent, **options):
    """Tenants and keys are named alike, and a handler can see its tenant."""
    tenants = []

    @app.handler("in", tenant=selector, order_by=selector, **options)
    async def handle(body: annotation, ctx: Context):
        tenants.append(ctx.tenant)

    async with Harness(app) as harness:
        for body in sent:
            await harness.send("in", body)
    return tenants


@pytest.mark.parametrize(
    ("annotation", "selector", "options"),
    [
        (dict, "body:account", {}),
        (Closed, "body:account", ROUTED),
        (model(account=int | float), "body:account", {}),
        (model(account=Decimal), "body:account", {}),
        (dict, "body:account", {"decoder": lambda body: json.loads(body, parse_float=Decimal)}),
        (bytes, lambda message: json.loads(message.body)["account"], {}),
    ],
)
async def test_a_whole_number_is_one_name_however_it_is_written(app, annotation, selector, options):
    sent = [f'{{"account": {number}}}' for number in ("70", "70.0", "70.00", "7e1", '"70"')]
    assert await found(app, annotation, selector, sent, **options) == ["70"] * 5


async def test_a_fraction_is_one_name_however_it_is_written(app):
    def decoder(body):
        return json.loads(body, parse_float=Decimal)

    sent = [f'{{"rate": {number}}}' for number in ("7.5", "7.50", "75e-1")]
    assert await found(app, dict, "body:rate", sent, decoder=decoder) == ["7.5"] * 3


async def test_a_decimal_name_is_never_rounded(app):
    numbers = ["12345.67", "12345.71", f"1.{'0' * 40}1", "1E+9999999", "1E-9999999"]
    sent = [{"rate": number} for number in numbers]
    with localcontext(prec=6):
        assert await found(app, model(rate=Decimal), "body:rate", sent) == numbers


async def test_other_values_are_named_by_their_text(app):
    values = [-7, 2**70, "7.0", "007", 7.5, True]
    sent = [{"account": value} for value in values]
    assert await found(app, dict, "body:account", sent) == [str(value) for value in values]


async def test_a_float_keeps_its_point_as_a_route_or_when_published(app):
    @app.handler("in", route_by="body:version", when=2.0)
    async def handle(body: dict): ...

    async with Harness(app) as harness:
        await harness.send("in", {"version": 2.0}, key=7.0, headers={"price": 7.0})
    (message,) = harness.handled
    assert (message.key, message.header("price")) == (b"7.0", b"7.0")


@pytest.mark.parametrize("options", [{}, ROUTED])
@pytest.mark.parametrize(
    ("annotation", "path", "sent", "expected"),
    [
        (dict, "items.0.id", [{"items": [{"id": 7}]}, {"items": []}, {"items": "ab"}], ["7", None, None]),
        (dict, "items.-1", [{"items": [1, 7]}, {"items": []}, {"items": {"-1": 7}}], ["7", None, "7"]),
        (list[Item], "1.id", [[{"itemId": 1}, {"itemId": 7}]], ["7"]),
        (model(items=list[Item]), "items.0.id", [{"items": [{"itemId": 7}]}], ["7"]),
        (model(items=tuple[Item, ...] | None), "items.0.itemId", [{"items": [{"itemId": 7}]}], ["7"]),
        (model(items=dict[str, Item]), "items.a.itemId", [{"items": {"a": {"itemId": 7}}}], ["7"]),
        (model(items=dict[int, Item]), "items.1.id", [{"items": {"1": {"itemId": 7}}}], ["7"]),
        (JsonValue, "of.id", [{"of": {"id": 7}}, [1]], ["7", None]),
        (model(extra=JsonValue), "extra.of.id", [{"extra": {"of": {"id": 7}}}, {"extra": 1}], ["7", None]),
        (model(pair=Pair), "pair.right", [{"pair": {"left": 1, "right": 7}}], ["7"]),
        (model(id=(int, Field(validation_alias=AliasPath("ids", 0)))), "id", [{"ids": [7]}], ["7"]),
        (Charge | Closed, "accountId", [{"accountId": 7}, {"account": 7}], ["7", "7"]),
        (Charge | dict, "account", [{"accountId": 7}, {"account": 7}], ["7", "7"]),
    ],
)
async def test_a_path_is_followed_through_lists_and_unions(app, annotation, path, sent, expected, options):
    assert await found(app, annotation, f"body:{path}", sent, **options) == expected


@pytest.mark.parametrize("options", [{}, ROUTED])
@pytest.mark.parametrize(
    ("annotation", "path", "sent"),
    [
        (Envelope[Item], "content.id", {"content": {"itemId": 7}}),
        (Envelope[list[Item]], "content.0.itemId", {"content": [{"itemId": 7}]}),
        (Sealed, "item.id", {"item": {"itemId": 7}}),
        (RootModel[Item], "root.id", {"itemId": 7}),
        (NewType("Sold", Item), "id", {"itemId": 7}),
        (model(item=NewType("Sold", Item)), "item.itemId", {"item": {"itemId": 7}}),
        (Camel, "account_id", {"accountId": 7}),
        (Camel, "payer", {"accountId": 1, "from": 7}),
        (Transfer, "account_id", {"accountId": 7}),
        (Transfer, "payer", {"from": 7}),
    ],
)
async def test_an_alias_is_followed_in_any_kind_of_model(app, annotation, path, sent, options):
    assert await found(app, annotation, f"body:{path}", [sent], **options) == ["7"]


async def test_one_model_of_a_union_may_have_the_field_as_a_property(app):
    assert await found(app, Closed | Derived, "body:account", [{"account": 7}, {"number": 7}]) == ["7", "7"]


@pytest.mark.parametrize(
    ("annotation", "path", "message"),
    [
        (model(items=list[Item]), "items.id", "a list takes an index, such as 0, not 'id'"),
        (model(items=list[Item]), "items.0.idd", "did you mean 'id'"),
        (dict, "items[0].id", "write 'body:items.0.id'"),
        (Derived, "key", "no field 'key'"),
        (Closed, "account.id", "no field 'id'"),
        (Charge | Refund, "accountId", "'accountId' is 'account' in one type and 'payer' in another"),
        (model("A", of=Charge) | model("B", of=Refund), "of.accountId", "'account' in one type"),
    ],
)
@pytest.mark.parametrize("option", ["order_by", "tenant"])
def test_a_path_that_would_be_missed_is_refused(app, annotation, path, message, option):
    async def handle(body: annotation): ...

    with pytest.raises(ConfigError, match=message):
        app.handler("in", **{option: f"body:{path}"})(handle)


async def test_a_model_of_a_union_that_lacks_the_field_has_no_tenant(app):
    tenants = []

    @app.handler("in", tenant="body:account")
    async def handle(body: Closed | Ping, ctx: Context):
        tenants.append(ctx.tenant)

    async with Harness(app) as harness:
        await harness.send("in", {"account": 7})
        await harness.send("in", {"type": "ping"})
    assert tenants == ["7", None]


async def test_a_coroutine_is_not_taken_for_a_key(app, caplog):
    async def look_up(message): ...

    @app.handler("in", order_by=lambda message: look_up(message))
    async def handle(body: bytes): ...

    async with Harness(app) as harness:
        await harness.send("in", b"")
    assert reasons(harness.parked) == ["invalid"]
    assert "cannot be asynchronous" in caplog.text
