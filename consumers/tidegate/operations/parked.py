"""Choosing among parked messages, and counting them."""

import inspect
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypedDict

from tidegate.broker import Parked, Parking
from tidegate.decoding import any_json
from tidegate.errors import ConfigError
from tidegate.handler import Handler
from tidegate.history import NO_HISTORY, History
from tidegate.message import Message
from tidegate.operations import naming
from tidegate.operations.times import MomentLike, moment
from tidegate.reasons import PARKED, Reason
from tidegate.schema import suggestion
from tidegate.selectors import as_name, as_text, name_reader

GroupBy = Literal["reason", "error", "tenant"]
OTHER = "(other)"
# Errors that quote an id are all different, and counting must not grow with them.
_MOST_GROUPS = 1000
_LONGEST_GROUP = 200
# Costly messages are parked apart, and return by themselves.
_PARKING_REASONS = [reason for reason in PARKED if reason is not Reason.COSTLY]


class Filters(TypedDict, total=False):
    """A message must pass all that are given. `None` is the same as leaving one out."""

    ids: Collection[str] | None
    reason: str | None
    error: str | None
    """Part of the error's text, in any letter case."""
    tenant: str | None
    key: str | bytes | None
    headers: Mapping[str, str | bytes] | None
    contains: str | bytes | None
    """Part of the body."""
    since: MomentLike | None
    until: MomentLike | None
    """When it was parked."""
    limit: int | None
    """The oldest this many."""


def history_of(parked: Parked) -> History:
    return parked.message.history or NO_HISTORY


class Chooser:
    def __init__(self, handlers: Sequence[Handler], filters: Filters, now: float) -> None:
        if unknown := filters.keys() - Filters.__annotations__.keys():
            name = min(unknown)
            raise ConfigError(f"There is no filter {name!r}{suggestion(name, list(Filters.__annotations__))}")
        self._handlers = handlers
        self._limit = filters.get("limit")
        if self._limit is not None and self._limit < 1:
            raise ConfigError("limit: expected 1 or more")
        self.tenant = naming.tenant_of(handlers[0], filters.get("tenant"))
        self._tenant = as_name(self.tenant)
        tenant = handlers[0].tenant
        # Each handler's model may have its own alias for the field.
        spellings = [*(one.fitted(tenant, decoded=False) for one in handlers), tenant] if tenant else []
        self._spellings = [name_reader(each) for each in dict.fromkeys(spellings)]
        self._read_decoded = None
        if tenant and tenant.path and handlers[0].selects_decoded:
            self._read_decoded = name_reader(handlers[0].fitted(tenant, decoded=True))
        self._tests = _tests(filters, now)

    def choose(self, parking: Parking) -> AsyncIterator[Parked]:
        everything = not self._tests and self._tenant is None and self._limit is None
        return aiter(parking) if everything else self._filtered(parking)

    async def count(self, parking: Parking, by: GroupBy) -> Counter[str]:
        """Beyond the first thousand groups, the rest are counted as `OTHER`."""
        if by == "tenant":
            naming.tenant_of(self._handlers[0], "any")
        elif by not in ("reason", "error"):
            raise ConfigError("Parked messages are counted by reason, error or tenant")
        counts: Counter[str] = Counter()
        async for parked in self.choose(parking):
            if by == "tenant":
                name = as_text(await self._tenant_of(parked.message) or b"")
            else:
                name = getattr(history_of(parked), by)
            name = name.partition("\n")[0][:_LONGEST_GROUP]
            counts[name if name in counts or len(counts) < _MOST_GROUPS else OTHER] += 1
        return counts

    async def _filtered(self, parking: Parking) -> AsyncIterator[Parked]:
        chosen = 0
        async for parked in parking:
            if all(test(parked) for test in self._tests) and (
                self._tenant is None or await self._tenant_of(parked.message) == self._tenant
            ):
                yield parked
                if (chosen := chosen + 1) == self._limit:
                    return

    async def _tenant_of(self, message: Message) -> bytes | None:
        """Many are parked because their bodies are invalid, so the bare JSON serves if decoding fails."""
        handler, selection = self._handlers[0], self._handlers[0].tenant
        assert selection is not None
        if self._read_decoded:
            with suppress(Exception):
                body: Any | Awaitable[Any] = handler.decode(message)
                return self._read_decoded(message, await body if inspect.isawaitable(body) else body)
        with suppress(Exception):
            body = any_json(message.body or b"") if selection.path else None
            names = (read(message, body) for read in self._spellings)
            return next((name for name in names if name is not None), None)
        return None


def _tests(filters: Filters, now: float) -> Sequence[Callable[[Parked], bool]]:
    tests: list[Callable[[Parked], bool]] = []
    if (given := filters.get("ids")) is not None:
        ids = {each.strip() for each in ([given] if isinstance(given, str) else given)}
        tests.append(lambda parked: parked.id in ids)
    if (reason := filters.get("reason")) is not None:
        if (code := reason.strip().lower()) not in _PARKING_REASONS:
            hint = suggestion(code, [each.value for each in _PARKING_REASONS])
            raise ConfigError(f"There is no reason {code!r} for parking{hint}")
        tests.append(lambda parked: history_of(parked).reason == code)
    if (error := filters.get("error")) is not None:
        part = _something("error", error).casefold()
        tests.append(lambda parked: part in history_of(parked).error.casefold())
    if (key := as_name(filters.get("key"))) is not None:
        tests.append(lambda parked: parked.message.key == key)
    if headers := [(name, as_name(value)) for name, value in (filters.get("headers") or {}).items()]:
        tests.append(lambda parked: all(as_name(parked.message.header(n)) == v for n, v in headers))
    if (contains := as_name(filters.get("contains"))) is not None:
        _something("contains", contains)
        tests.append(lambda parked: contains in (parked.message.body or b""))
    if (since := filters.get("since")) is not None:
        first = moment(since, now, "since")
        tests.append(lambda parked: parked.parked_at >= first)
    if (until := filters.get("until")) is not None:
        last = moment(until, now, "until")
        tests.append(lambda parked: parked.parked_at <= last)
    return tests


def _something(name: str, value: Any) -> Any:
    """An unset shell variable must not turn a narrow purge into a whole one."""
    if not value:
        raise ConfigError(f"{name}: the text is empty, and would match every message")
    return value
