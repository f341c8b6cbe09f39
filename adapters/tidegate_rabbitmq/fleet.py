"""The group's broadcasts, on two streams: all of them for a while, and the kept ones for good."""

import asyncio
import base64
import contextlib
from collections.abc import AsyncIterator

from tidegate.errors import BrokerError
from tidegate_rabbitmq.connector import Connector
from tidegate_rabbitmq.link import Link
from tidegate_rabbitmq.tail import Record, Tail, encode
from tidegate_rabbitmq.topology import ensure, fleet_queues, send

Broadcast = tuple[str, bytes | None]

_RETRY_PAUSE = 1
# Reading this many records takes some tens of milliseconds.
_SUM_UP_AFTER = 1000
_SUM_UP_TIMEOUT = 2


def to_record(key: str, value: bytes | None, keep: bool) -> Record:
    return {"key": key, "value": None if value is None else base64.b64encode(value).decode(), "keep": keep}


def from_record(record: Record) -> Broadcast | None:
    key, value = record.get("key"), record.get("value", 0)
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(key, str) and key:
            return key, None if value is None else base64.b64decode(value, validate=True)
    return None


async def broadcast(connector: Connector, key: str, value: bytes | None, keep: bool) -> None:
    link, (everything, kept) = connector.link, fleet_queues(connector.group)
    record = [encode(to_record(key, value, keep))]
    # Kept first: a listener that starts between the two then hears it twice, rather than never.
    for queue in (kept, everything) if keep else (everything,):
        await send(link, queue, record)


async def listen(connector: Connector) -> AsyncIterator[Broadcast]:
    known: dict[str, bytes] = {}
    begun = False
    while True:
        link = await connector.ready()
        heard: asyncio.Queue[Record | BrokerError] = asyncio.Queue()
        try:
            tail = Tail(link, fleet_queues(connector.group)[0].name, heard.put_nowait)
            async with tail.channel:
                tail.channel.on_lost = heard.put_nowait
                await ensure(link, *fleet_queues(connector.group))
                await tail.start("next")
                before, known = known, await _read_kept(link, connector.group)
                for key in before.keys() - known.keys():
                    yield key, None
                for key, kept in list(known.items()):
                    if before.get(key) != kept:
                        yield key, kept
                if not begun:
                    begun = True
                    yield "", None
                while not isinstance(record := await heard.get(), BrokerError):
                    if item := from_record(record):
                        if record.get("keep"):
                            _apply(known, item)
                        yield item
        except BrokerError:
            if not begun and not link.lost.done():
                raise
        await asyncio.wait([link.lost], timeout=_RETRY_PAUSE)


async def _read_kept(link: Link, group: str) -> dict[str, bytes]:
    """Every reader leaves a marker, so now and then one sums up, and later ones read only the end."""
    stream = fleet_queues(group)[1].name
    start = max(await link.count(stream) - 2 * _SUM_UP_AFTER, 0)
    records, end = await _read_from(link, stream, start)
    covered, summary = _latest_summary(records)
    if covered + 1 < start:
        records, end = await _read_from(link, stream, 0)
        covered, summary = _latest_summary(records)
    values: dict[str, bytes] = {}
    for record in [*summary, *(record for offset, record in records.items() if offset > covered)]:
        _apply(values, from_record(record))
    if end - covered > _SUM_UP_AFTER and not link.blocked:
        summary = [to_record(key, value, True) for key, value in values.items()]
        with contextlib.suppress(BrokerError, TimeoutError):
            async with asyncio.timeout(_SUM_UP_TIMEOUT):
                await link.send(stream, [encode({"summary": summary, "covers": end})])
    return values


async def _read_from(link: Link, stream: str, start: int) -> tuple[dict[int, Record], int]:
    """The records by offset, and the last offset that was read."""
    records: dict[int, Record] = {}
    tail: Tail = Tail(link, stream, lambda record: records.update({tail.offset: record}))
    async with tail.channel:
        await tail.start(start or "first")
        await tail.catch_up()
    return records, tail.offset


def _latest_summary(records: dict[int, Record]) -> tuple[int, list[Record]]:
    """The last offset that it covers, or -1, and its broadcasts."""
    for offset, record in reversed(records.items()):
        match record:
            case {"summary": list(summary), "covers": int(covered)} if covered < offset:
                return covered, [each for each in summary if isinstance(each, dict)]
    return -1, []


def _apply(values: dict[str, bytes], item: Broadcast | None) -> None:
    if item:
        key, value = item
        if value is None:
            values.pop(key, None)
        else:
            values[key] = value
