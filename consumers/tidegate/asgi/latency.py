"""Request latency as a signal. Each endpoint is compared with its own norm, and then they vote."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import median_low

from tidegate.asgi.http import Scope
from tidegate.dependencies.calls import Calls
from tidegate.latest import keep_latest
from tidegate.overload.classifier import EXPIRY
from tidegate.overload.governor import PROCESS
from tidegate.overload.signals import DependencySignals

# Clients choose the paths, so only the latest are kept, and only their beginnings.
_KEPT = 1024
_LONGEST_SHAPE = 200
_IDENTIFIER = re.compile(r"\d+|[0-9a-fA-F-]{16,}")


def shape(method: str, path: Sequence[str]) -> str:
    """The same for requests that differ only in a number or a UUID."""
    parts = ("#" if _IDENTIFIER.fullmatch(part) else part for part in path)
    return "/".join((method, *parts))[:_LONGEST_SHAPE]


class _Endpoint:
    def __init__(self, subjects: Sequence[str]) -> None:
        self.subjects = subjects
        self.signals = DependencySignals()
        self.calls = Calls()
        self.ratio = self.median = 0.0
        self.read_at = -math.inf


class Latencies:
    def __init__(self) -> None:
        self._endpoints: dict[Hashable, _Endpoint] = {}
        self._by_shape: dict[str, _Endpoint] = {}

    def add(self, scope: Scope, shaped: str, uses: Sequence[str], status: int, latency: float) -> None:
        """Only answers that took real work count: a 404 or an instant error would lower the norm."""
        # Starlette and FastAPI leave the function that they chose in the scope.
        name = (scope["method"], id(scope["endpoint"])) if "endpoint" in scope else shaped
        endpoint = self._endpoints.get((name, uses))
        slow_error = status >= 500 and endpoint and latency > (endpoint.signals.norm or math.inf)
        if status < 300 or slow_error:
            endpoint = endpoint or _Endpoint(uses or [PROCESS])
            endpoint.calls.latencies.append(latency)
            keep_latest(self._endpoints, (name, uses), endpoint, _KEPT)
            keep_latest(self._by_shape, shaped, endpoint, _KEPT)

    def expected(self, shaped: str, now: float) -> float:
        """What such a request takes at present. It lapses, so that refusing them all cannot last."""
        endpoint = self._by_shape.get(shaped)
        return endpoint.median if endpoint and now - endpoint.read_at < EXPIRY else 0.0

    def measure(self, now: float) -> dict[str, float]:
        """For the process and each dependency: the slowdown that most of its busy endpoints have reached."""
        votes = defaultdict(list)
        for endpoint in self._endpoints.values():
            if endpoint.calls.latencies:
                calls, endpoint.calls = endpoint.calls, Calls()
                readings = endpoint.signals.measure(calls, now)
                if "latency_ratio" in readings:
                    endpoint.ratio, endpoint.median = readings["latency_ratio"], readings["latency_p50"]
                    endpoint.read_at = now
            if now - endpoint.read_at < EXPIRY:
                for subject in endpoint.subjects:
                    votes[subject].append(endpoint.ratio)
        return {subject: median_low(ratios) for subject, ratios in votes.items()}
