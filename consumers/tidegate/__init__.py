"""Runs Kafka and RabbitMQ handlers as fast as the systems behind them can bear, and no faster."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tidegate.app import App
    from tidegate.context import Context
    from tidegate.dependencies.dependency import Dependency
    from tidegate.errors import BrokerError, ConfigError, TidegateError
    from tidegate.message import Message
    from tidegate.outcomes import Defer, Overloaded, Park, Refused
    from tidegate.overload.feature import Feature
    from tidegate.overload.levels import Level
    from tidegate.reasons import Reason
    from tidegate.retry import Retry
    from tidegate.router import Router

__all__ = [
    "App",
    "BrokerError",
    "ConfigError",
    "Context",
    "Defer",
    "Dependency",
    "Feature",
    "Level",
    "Message",
    "Overloaded",
    "Park",
    "Reason",
    "Refused",
    "Retry",
    "Router",
    "TidegateError",
]

# Imported on first use, so that `tidegate --help` does not wait for pydantic.
_MODULES = {
    "App": "app",
    "BrokerError": "errors",
    "ConfigError": "errors",
    "Context": "context",
    "Defer": "outcomes",
    "Dependency": "dependencies.dependency",
    "Feature": "overload.feature",
    "Level": "overload.levels",
    "Message": "message",
    "Overloaded": "outcomes",
    "Park": "outcomes",
    "Reason": "reasons",
    "Refused": "outcomes",
    "Retry": "retry",
    "Router": "router",
    "TidegateError": "errors",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'tidegate' has no attribute {name!r}")
        return getattr(import_module(f"tidegate.{_MODULES[name]}"), name)
