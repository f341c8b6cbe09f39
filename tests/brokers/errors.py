"""The two ways in which a test can be left without a broker."""


class BrokerUnavailable(Exception):
    """This machine lacks what the broker needs. The message says what to install."""


class BrokerFailed(Exception):
    """The broker should have worked here, and did not."""
