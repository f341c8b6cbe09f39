"""The errors that Tidegate raises. Each has one message that names the cause and holds no secret."""


class TidegateError(Exception):
    """Base of the errors below."""


class ConfigError(TidegateError, ValueError):
    """A URL, setting or handler cannot be used as written."""


class BrokerError(TidegateError):
    """The broker cannot be reached, or refused a request."""
