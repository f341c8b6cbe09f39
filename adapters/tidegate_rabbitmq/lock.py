"""The right to read an ordered queue. It ends with the connection, as the held messages do."""

from tidegate.errors import BrokerError
from tidegate_rabbitmq.channel import ACCESS_REFUSED, RESOURCE_LOCKED, Channel, Refused
from tidegate_rabbitmq.link import Link


async def try_lock(link: Link, name: str) -> Channel | None:
    """Be the only consumer of the queue `name`, until the returned channel closes.

    The queue is exclusive to this connection, so it depends on no other node. A user who may not declare
    it uses a classic queue that was made beforehand.
    """
    channel = link.channel()
    try:
        if await link.depth(name) is None:
            await _declare(channel, name)
        await channel.consume(name, 1, exclusive=True)
    except BaseException as error:
        channel.close()
        if isinstance(error, Refused) and _taken(error):
            return None
        raise
    return channel


async def _declare(channel: Channel, name: str) -> None:
    classic = {"x-queue-type": "classic"}
    try:
        await channel.call(
            channel.pika.queue_declare, name, exclusive=True, auto_delete=True, arguments=classic
        )
    except Refused as error:
        if error.code != ACCESS_REFUSED:
            raise
        raise BrokerError(
            f"The RabbitMQ user may not declare the queue {name!r}. Allow that, or create it as a durable "
            "classic queue"
        ) from None


def _taken(error: Refused) -> bool:
    return error.code == RESOURCE_LOCKED or (error.code == ACCESS_REFUSED and "exclusive use" in str(error))
