"""Test an app with no broker, on a virtual clock."""

from tidegate.testing.harness import Harness
from tidegate.testing.recording import Outcome

__all__ = ["Harness", "Outcome"]
