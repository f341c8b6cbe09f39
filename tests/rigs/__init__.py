"""One way to drive every kind of broker in a test. Ask for the `rig` fixture to run on all four."""

from .base import Record, Rig
from .fixtures import KINDS, on, open_rig
from .proxy import Proxy
from .sink import RecordingSink
from .waiting import eventually

__all__ = ["KINDS", "Proxy", "Record", "RecordingSink", "Rig", "eventually", "on", "open_rig"]
