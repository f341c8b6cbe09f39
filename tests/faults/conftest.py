import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.brokers import BrokerFailed, BrokerUnavailable

from .scenario import broker_of, play

# As many as keep one core busy, and leave another to the other tests.
_AT_ONCE = 5


class Company:
    """Plays the selected scenarios ahead of their tests. One that is marked `soak` plays alone."""

    def __init__(self, request):
        self._request = request
        self._threads = ThreadPoolExecutor(_AT_ONCE)
        self._playing = {}
        self._unplayed = [
            item
            for item in request.session.items
            if hasattr(getattr(item, "function", None), "scenario") and not item.get_closest_marker("soak")
        ]

    def wait_for(self, item):
        while self._unplayed:
            each = self._unplayed.pop(0)
            # Its own test meets the same problem, and reports it.
            with contextlib.suppress(BrokerFailed, BrokerUnavailable):
                self._playing[each] = self._threads.submit(self._play, each, self._url(each))
        if item in self._playing:
            if error := self._playing.pop(item).exception():
                raise error
        else:
            self._play(item, self._url(item))

    def close(self):
        self._threads.shutdown(cancel_futures=True)

    def _url(self, item):
        if item.function.own_broker is not None:
            return None
        return self._request.getfixturevalue(f"{broker_of(item.callspec.params['kind'])}_url")

    @staticmethod
    def _play(item, url):
        asyncio.run(play(item, url))


def pytest_itemcollected(item):
    # One process plays them all. Two companies at once would starve the brokers that they start.
    item.add_marker(pytest.mark.xdist_group("faults"))
    if (soak := getattr(item.function, "soak", ())) and item.callspec.id.startswith(soak):
        item.add_marker(pytest.mark.soak)
    # A test also waits for the scenarios that play before its own.
    if not item.get_closest_marker("timeout"):
        item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(scope="session")
def company(request):
    with contextlib.closing(Company(request)) as opened:
        yield opened


@pytest.fixture
def case():
    """For a scenario without `cases`."""
