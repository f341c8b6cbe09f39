"""Runs Kafka and RabbitMQ handlers as fast as the systems behind them can bear, and no faster."""

# Lazy, so that `tidegate --help` does not wait for pydantic.
lazy from tidegate.app import App
lazy from tidegate.context import Context
lazy from tidegate.dependencies.dependency import Dependency
lazy from tidegate.errors import BrokerError, ConfigError, TidegateError
lazy from tidegate.message import Message
lazy from tidegate.outcomes import Defer, Overloaded, Park, Refused
lazy from tidegate.overload.feature import Feature
lazy from tidegate.overload.levels import Level
lazy from tidegate.reasons import Reason
lazy from tidegate.retry import Retry
lazy from tidegate.router import Router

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
