"""Scraping, as Prometheus would."""

import asyncio
from http.client import HTTPConnection

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.brokers.ports import HOST
from tidegate.telemetry.metrics import Collector


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [one for family in text_string_to_metric_families(text) for one in family.samples]

    def find(self, name, **labels):
        return [
            one
            for one in self.samples
            if one.name == f"tidegate_{name}" and labels.items() <= one.labels.items()
        ]

    def value(self, name, **labels):
        (sample,) = self.find(name, **labels)
        return sample.value


def scraper(*apps):
    registry = CollectorRegistry()
    registry.register(Collector(*apps))
    return lambda: Scrape(generate_latest(registry).decode())


def request(port, path, method="GET"):
    connection = HTTPConnection(HOST, port, timeout=20)
    try:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


async def get(port, path, method="GET"):
    return await asyncio.to_thread(request, port, path, method)


async def forever(body: bytes):
    await asyncio.Event().wait()
