"""Broker and rig fixtures, and the Hypothesis profile."""

import contextlib
import os
from collections.abc import Generator, Iterator

import pytest
from hypothesis import HealthCheck, settings

from tests.brokers import BROKERS, BrokerFailed, BrokerUnavailable, download, running
from tests.rigs.fixtures import rig, rig_kind, rig_url  # noqa: F401

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=50, suppress_health_check=[HealthCheck.too_slow]
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=2000)
settings.load_profile("quick")

_SKIP_REASONS = pytest.StashKey[set[str]]()


@pytest.fixture(scope="session")
def kafka_url() -> Iterator[str]:
    with running("kafka") as url:
        yield url


@pytest.fixture(scope="session")
def rabbitmq_url() -> Iterator[str]:
    with running("rabbitmq") as url:
        yield url


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_SKIP_REASONS] = set()
    for name, broker in BROKERS.items():
        config.addinivalue_line("markers", f"{name}: needs a real {broker.title}")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config) -> None:
    """Parallel runs share one broker of each kind."""
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    for name, broker in BROKERS.items():
        # The fixture meets the same problem, and reports it against the tests that it affects.
        with contextlib.suppress(BrokerFailed, BrokerUnavailable):
            os.environ[broker.variable] = stack.enter_context(running(name))


@pytest.hookimpl(trylast=True)
def pytest_itemcollected(item: pytest.Item) -> None:
    """Mark a test by its fixtures, or by a parameter that names the broker or its fixture."""
    # A file's tests run in one process, since they may share a broker of their own.
    if not item.get_closest_marker("xdist_group"):
        item.add_marker(pytest.mark.xdist_group(item.path.relative_to(item.config.rootpath).as_posix()))
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    words = {value for value in parameters if isinstance(value, str)}
    for name in BROKERS:
        if f"{name}_url" in getattr(item, "fixturenames", ()) or words & {name, f"{name}_url"}:
            item.add_marker(name)


def pytest_collection_finish(session: pytest.Session) -> None:
    """Download now, so that a slow network does not use up the first test's timeout."""
    if session.config.option.collectonly:
        return
    for name in BROKERS:
        if any(item.get_closest_marker(name) for item in session.items):
            # The fixture meets the same problem, and reports it against the tests that it affects.
            with contextlib.suppress(BrokerFailed, BrokerUnavailable):
                download(name)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None]:
    with _skip_without_broker(item.config):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    with _skip_without_broker(item.config):
        return (yield)


@contextlib.contextmanager
def _skip_without_broker(config: pytest.Config) -> Iterator[None]:
    """Covers the shared brokers, and also the native ones that a test starts for itself."""
    try:
        yield
    except BrokerUnavailable as error:
        if os.environ.get("CI", "").lower() in {"true", "1"}:
            raise
        config.stash[_SKIP_REASONS].add(str(error))
        pytest.skip(str(error))


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    if reasons := config.stash[_SKIP_REASONS]:
        terminalreporter.section("brokers that did not run", yellow=True, bold=True)
        for reason in sorted(reasons):
            terminalreporter.line(reason)
