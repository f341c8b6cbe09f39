"""Avro in Confluent's wire format, with schemas from a Schema Registry.

Needs confluent-kafka[avro]. Set TIDEGATE_BROKER and SCHEMA_REGISTRY_URL, then:
tidegate run examples.avro_orders:app
"""

import os
from collections.abc import AsyncIterator

from confluent_kafka.schema_registry import AsyncSchemaRegistryClient, SchemaRegistryError
from confluent_kafka.schema_registry.avro import AsyncAvroDeserializer
from confluent_kafka.serialization import SerializationError
from pydantic import BaseModel

from tidegate import App

app = App(group="warehouse")
deserialize: AsyncAvroDeserializer


class Order(BaseModel):
    sku: str
    count: int = 1


@app.lifespan
async def schema_registry() -> AsyncIterator[None]:
    global deserialize
    # Tidegate does the retrying, and holds no permit while it waits.
    settings = {"url": os.environ["SCHEMA_REGISTRY_URL"], "max.retries": 0}
    async with AsyncSchemaRegistryClient(settings) as registry:
        deserialize = await AsyncAvroDeserializer(registry)
        yield


async def decode(body: bytes) -> Order:
    """A `ValueError` parks the message. Any other error is taken for the registry's, and is retried."""
    try:
        return Order.model_validate(await deserialize(body))
    except (SerializationError, EOFError, IndexError) as error:
        raise ValueError("not Avro in Confluent's wire format") from error
    except SchemaRegistryError as error:
        if error.http_status_code == 404:
            raise ValueError("the registry has no such schema") from error
        raise


@app.handler("orders", decoder=decode)
async def pick(order: Order) -> None:
    await app.publish("picks", order, key=order.sku)
