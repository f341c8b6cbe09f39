"""A broker inside the process, for tests, simulations and the demo."""

from tidegate_memory.broker import Memory

__all__ = ["Memory"]
