"""The gate: the routes of a web application, its middleware, and the wait for background jobs."""

import asyncio
import logging
import math
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import partial

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from tidegate.app import App
from tidegate.asgi import http
from tidegate.asgi.admission import Admission
from tidegate.asgi.exchange import Exchange
from tidegate.asgi.http import Application, Receive, Scope, Send
from tidegate.asgi.latency import Latencies, shape
from tidegate.asgi.rules import Cost, Options, Pattern, Rule
from tidegate.dependencies.calls import TICK
from tidegate.dependencies.dependency import RUNNER, Dependency
from tidegate.errors import ConfigError
from tidegate.operations.naming import dependency_name
from tidegate.outcomes import Overloaded, Refused
from tidegate.overload.levels import PRIORITIES, Priority
from tidegate.overload.policy import REDUCED_SHARE
from tidegate.overload.thresholds import DEFAULTS, STABLE_FOR
from tidegate.reasons import Reason
from tidegate.router import several
from tidegate.units import DurationLike

log = logging.getLogger("tidegate")

Uses = Dependency | str | Sequence[Dependency | str]

HEALTH_CHECKS = ("/health", "/healthz", "/livez", "/ready", "/readyz", "/metrics")
SIGNAL = "request_latency"
ADMITTED = "admitted"
# As often as a dependency's latency is read.
_READ_EVERY = 0.5
_LOG_EVERY = 10.0
# A job that last passed long ago has been idle rather than working, so its rest is capped.
_LONGEST_REST = 5.0
_PASSED_AT: ContextVar[float] = ContextVar("tidegate_passed_at", default=math.inf)


class Gate(Collector):
    """Admits requests and background jobs by the app's levels, and tells the app when requests slow down.

    `uses` names the dependencies of routes and jobs that name none. `spare` lists routes that always pass.
    The two headers are the client's word, so they can only get its own request refused.
    """

    def __init__(
        self,
        app: App,
        *,
        uses: Uses = (),
        spare: Sequence[str] = HEALTH_CHECKS,
        retry_header: str = "Retry-Attempt",
        deadline_header: str = "Request-Timeout",
    ) -> None:
        self._app = app
        self._uses = self._names(uses)
        self._spare = [Pattern(text) for text in ([spare] if isinstance(spare, str) else spare)]
        self._retry_header = _header_name("retry_header", retry_header)
        self._deadline_header = _header_name("deadline_header", deadline_header)
        self._rules: list[Rule] = []
        self._other = Rule(Pattern("/*"), Options(), self._uses)
        self._latencies = Latencies()
        self._unlogged: Counter[str] = Counter()
        self._logged_at = -math.inf
        thresholds = DEFAULTS["latency_ratio"].model_dump(exclude_none=True)
        app.signal(SIGNAL, self._read, every=_READ_EVERY, **thresholds)

    def route(
        self,
        pattern: str,
        *,
        priority: Priority = "default",
        uses: Uses | None = None,
        cost: Cost | None = None,
        max_cost: float | None = None,
        deadline: DurationLike | None = None,
        measured: bool = True,
    ) -> None:
        """Say how to treat the requests that match `pattern`. The first route that matches is used."""
        parsed = Pattern(pattern)
        if any(rule.pattern.text == parsed.text for rule in self._rules):
            raise ConfigError(f"There is already a route {parsed.text!r}")
        given = {"priority": priority, "cost": cost, "max_cost": max_cost, "deadline": deadline}
        options = Options.check(given | {"measured": measured}, f"Route {parsed.text!r}")
        self._rules.append(Rule(parsed, options, self._uses if uses is None else self._names(uses)))

    def middleware(self, app: Application) -> Application:
        """Wrap an ASGI application. For FastAPI and Starlette: `api.add_middleware(gate.middleware)`."""
        root = http.own_root(app)

        async def admit(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                await self._serve(app, root, scope, receive, send)
            else:
                await app(scope, receive, send)

        return admit

    async def wait(self, priority: Priority = "background", *, uses: Uses | None = None) -> None:
        """Return when the policy lets this priority run. Call it before each step of a job."""
        rank = PRIORITIES.index(Options.check({"priority": priority}, "wait").priority)
        names = self._uses if uses is None else self._names(uses)
        now = self._app.governor().clock.now
        worked = min(max(0.0, now() - _PASSED_AT.get()), _LONGEST_REST)
        # Even a job that never waits must let the loop run, or no level could rise.
        await asyncio.sleep(0)
        while True:
            admission = Admission(self._app.governor(), rank, names)
            action = admission.ask(now())
            if action == "reduced" and worked and not names:
                await asyncio.sleep(worked * (1 / REDUCED_SHARE - 1))
                worked = 0
            elif action == "pause" or (action == "reduced" and not admission.fits_reduced()):
                await asyncio.sleep(TICK)
            else:
                _PASSED_AT.set(now())
                return

    @property
    def counts(self) -> Counter[str]:
        """Requests so far: `admitted`, and each reason for a 503."""
        return sum((rule.counts.copy() for rule in (*self._rules, self._other)), Counter[str]())

    def collect(self) -> Iterator[Metric]:
        """For Prometheus: `REGISTRY.register(gate)`."""
        labels = "group", "route", "priority", "decision"
        family = CounterMetricFamily("tidegate_requests", "Web requests, admitted or refused.", labels=labels)
        group = self._app.settings.group or ""
        rules = {rule.pattern.text: rule for rule in (self._other, *self._rules)}
        for text, rule in rules.items():
            for decision in (ADMITTED, *http.DETAILS):
                family.add_metric((group, text, rule.options.priority, str(decision)), rule.counts[decision])
        yield family

    async def _serve(
        self, application: Application, root: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        method, path = scope["method"], http.route_segments(scope, root)
        if any(pattern.matches(method, path) for pattern in self._spare):
            await application(scope, receive, send)
            return
        rule = next((rule for rule in self._rules if rule.pattern.matches(method, path)), self._other)
        admission, shaped = Admission(self._app.governor(), rule.rank, rule.uses), shape(method, path)
        if reason := self._refusal(rule, admission, scope, shaped):
            # The level needs this long to step down, and the spread keeps clients from returning together.
            await self._refuse(send, rule, reason, STABLE_FOR * admission.level * random.uniform(0.5, 1.5))
            return

        async def overloaded(error: Overloaded) -> None:
            reason = Reason.REFUSED if isinstance(error, Refused) else Reason.OVERLOADED
            await self._refuse(send, rule, reason, error.retry_after or 0)

        rule.counts[ADMITTED] += 1
        measure = partial(self._latencies.add, scope, shaped, rule.uses)
        answered = measure if rule.options.measured else lambda status, latency: None
        token = RUNNER.set(admission)
        try:
            exchange = Exchange(receive, send, admission.governor.clock.now, answered, overloaded)
            await exchange.serve(application, scope)
        finally:
            RUNNER.reset(token)

    def _refusal(self, rule: Rule, admission: Admission, scope: Scope, shaped: str) -> str | None:
        now = admission.governor.clock.now()
        left = min(http.time_left(scope, self._deadline_header), rule.options.deadline or math.inf)
        # With capacity to spare, even a poor chance is worth taking.
        if left <= (self._latencies.expected(shaped, now) if admission.level else 0):
            return Reason.EXPIRED
        retry = bool(http.whole_number(http.header(scope, self._retry_header)))
        return rule.refusal(admission, scope, now, retry=retry)

    async def _refuse(self, send: Send, rule: Rule, reason: str, wait: float) -> None:
        rule.counts[str(reason)] += 1
        self._unlogged[f"{rule.pattern.text} ({reason})"] += 1
        await http.send_problem(send, reason, max(1, math.ceil(wait)))

    def _read(self) -> None:
        """It has a reading for several subjects, so it gives them to the classifier itself."""
        governor = self._app.governor()
        now = governor.clock.now()
        for subject, ratio in self._latencies.measure(now).items():
            governor.classifier.read(subject, {SIGNAL: ratio}, now)
        if self._unlogged and now - self._logged_at >= _LOG_EVERY:
            refusals = ", ".join(f"{count} of {what}" for what, count in self._unlogged.most_common())
            log.warning("Refused requests: %s", refusals)
            self._unlogged, self._logged_at = Counter(), now

    def _names(self, uses: Uses) -> tuple[str, ...]:
        return tuple(dependency_name(one, self._app.dependencies, "uses=") for one in several(uses))


def _header_name(option: str, name: str) -> bytes:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]+", name.strip())):
        raise ConfigError(f"{option}= takes the name of an HTTP header")
    return name.strip().lower().encode()
