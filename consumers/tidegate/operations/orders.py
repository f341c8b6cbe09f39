"""Standing orders: kept on the fleet channel, one for each key, until they are lifted or expire."""

import logging
import secrets
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote

from pydantic import Field, ValidationError, model_validator

from tidegate.clock import running_clock
from tidegate.errors import ConfigError
from tidegate.operations.naming import read
from tidegate.operations.times import moment_text
from tidegate.operations.wire import Name, Seconds, Value
from tidegate.telemetry.snapshot import NamedLevel
from tidegate.units import DurationLike, seconds

log = logging.getLogger("tidegate")

_LONGEST = 1000 * 365.25 * 86400
PREFIX = "order/"
Kind = Literal["pause", "rate", "concurrency", "level"]
_MOST = 10_000


def order_key(kind: Kind, subject: str | None = None, tenant: str | None = None) -> str:
    return PREFIX + "/".join(quote(part, safe="") for part in (kind, subject, tenant) if part is not None)


def new_id() -> str:
    return secrets.token_hex(6)


class Order(Value):
    id: Name
    kind: Kind
    subject: Name | None = None
    """The source of a pause, or the dependency of a limit."""
    tenant: Name | None = None
    rate: Annotated[float, Field(gt=0)] | None = None
    concurrency: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    level: NamedLevel | None = None
    issued: Seconds
    until: Seconds | None = None
    """Seconds since 1970, as is `issued`."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.subject is None) != (self.kind == "level"):
            raise ValueError("every order but a level has a subject")
        if self.kind != "pause" and (getattr(self, self.kind) is None or self.tenant is not None):
            raise ValueError(f"this order takes a {self.kind}, and no tenant")
        return self

    @property
    def key(self) -> str:
        return order_key(self.kind, self.subject, self.tenant)

    def __str__(self) -> str:
        match self.kind:
            case "pause":
                what = f"pause {f'tenant {self.tenant!r} of ' if self.tenant else ''}{self.subject!r}"
            case "rate":
                what = f"limit {self.subject!r} to {self.rate:g}/s for the group"
            case "concurrency":
                what = f"limit {self.subject!r} to {self.concurrency} at once in each worker"
            case "level":
                what = f"hold the level at {self.level} or above"
        return f"{what}, until {'it is lifted' if self.until is None else moment_text(self.until)}"


class OrderBook:
    def __init__(self) -> None:
        self.expired: dict[str, float] = {}
        """When each order ended that the broker still keeps."""
        self._orders: dict[str, Order] = {}
        self._warned = False

    def hear(self, key: str, value: bytes | None) -> None:
        self._orders.pop(key, None)
        self.expired.pop(key, None)
        if value is None:
            return
        order = Order.unpack(value)
        if order is not None and order.key != key:
            order = None
        if order is not None and order.until and order.until <= running_clock().wall():
            self._note_expired(key, order.until)
        elif order is not None and len(self._orders) < _MOST:
            self._orders[key] = order
        elif not self._warned:
            self._warned = True
            log.error("Ignoring the order %r: it is damaged, from a newer release or one too many", key[:200])

    def drop_expired(self, wall: float) -> bool:
        """Returns whether any had expired."""
        ended = {
            key: order.until for key, order in self._orders.items() if order.until and order.until <= wall
        }
        for key, until in ended.items():
            del self._orders[key]
            self._note_expired(key, until)
        return bool(ended)

    def get(self, key: str) -> Order | None:
        return self._orders.get(key)

    def by_key(self) -> dict[str, Order]:
        return dict(self._orders)

    def __iter__(self) -> Iterator[Order]:
        return iter(self._orders.values())

    def _note_expired(self, key: str, until: float) -> None:
        if len(self.expired) < _MOST:
            self.expired[key] = until


def new_order(kind: Kind, duration: DurationLike | None, **fields: Any) -> dict[str, Order | None]:
    """Under its key."""
    now = running_clock().wall()
    lasts = None if duration is None else read("duration", seconds, duration)
    if lasts == 0:
        raise ConfigError("duration: expected more than zero")
    if lasts and lasts > _LONGEST:
        raise ConfigError("duration: expected at most 1,000 years. Leave it out for an order with no end")
    try:
        order = Order(id=new_id(), kind=kind, issued=now, until=lasts and now + lasts, **fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ConfigError(f"{''.join(map(str, problem['loc']))}: {problem['msg']}") from None
    return {order.key: order}
