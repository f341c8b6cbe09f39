"""From a broker URL to its adapter."""

import sys
from importlib.metadata import entry_points

from tidegate.broker import Broker
from tidegate.errors import ConfigError


def open_broker(url: str) -> Broker:
    """Build the adapter registered for the URL's scheme. No error repeats the URL: it may hold a password."""
    adapters = entry_points(group="tidegate.brokers")
    scheme, separator, rest = url.strip().partition("://")
    scheme = scheme.lower()
    if not separator or scheme not in adapters.names:
        known = ", ".join(f"{name}://" for name in sorted(adapters.names))
        found = f", not {scheme}://" if separator and scheme.isalnum() else ""
        raise ConfigError(f"The broker URL must start with one of {known}{found}")
    adapter, mode = adapters[scheme], sys.get_lazy_imports()
    # Under `-X lazy_imports=all`, a missing client would not show until its first use.
    sys.set_lazy_imports("normal")
    try:
        broker: Broker = adapter.load()(f"{scheme}://{rest}")
    except ModuleNotFoundError as error:
        extra = adapter.module.removeprefix("tidegate_")
        raise ConfigError(
            f"{scheme}:// needs the package {error.name!r}. Install Tidegate with its {extra!r} extra: "
            f"pip install '.[{extra}]' in its checkout"
        ) from None
    finally:
        sys.set_lazy_imports(mode)
    return broker
