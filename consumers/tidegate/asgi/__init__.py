"""Admission for web requests and background jobs, on the levels and the policy that handlers follow."""

from tidegate.asgi.gate import Gate

__all__ = ["Gate"]
