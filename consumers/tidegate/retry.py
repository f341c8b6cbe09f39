"""A handler's retry policy, in tenacity's terms."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import tenacity
from tenacity import RetryCallState

from tidegate.errors import ConfigError
from tidegate.reasons import Reason
from tidegate.units import seconds

# Ten attempts with these waits take about four minutes.
_WAIT = tenacity.wait_exponential(max=60) + tenacity.wait_random(0, 0.5)
_STOP = tenacity.stop_after_attempt(10)
_ANY_ERROR = tenacity.retry_if_exception_type(BaseException)
_RETRYING = tenacity.Retrying()


@dataclass(frozen=True, kw_only=True)
class Retry:
    """Takes tenacity's `wait`, `stop` and `retry` objects, or plain functions of a `RetryCallState`."""

    wait: Callable[[RetryCallState], float] = _WAIT
    stop: Callable[[RetryCallState], bool] = _STOP
    retry: Callable[[RetryCallState], bool] = _ANY_ERROR

    def __post_init__(self) -> None:
        examples = {
            "wait": "wait_fixed(2)",
            "stop": "stop_after_attempt(5)",
            "retry": "retry_if_exception(f)",
        }
        for name, example in examples.items():
            for part in _parts(getattr(self, name)):
                if not callable(part) or isinstance(part, type):
                    raise ConfigError(f"Retry({name}=) takes a tenacity object, such as {example}")
                if any(
                    map(inspect.iscoroutinefunction, (part, part.__call__, getattr(part, "predicate", 0)))
                ):
                    raise ConfigError(f"Retry({name}=) cannot be asynchronous")
                if isinstance(part, tenacity.retry_if_result | tenacity.retry_if_not_result):
                    raise ConfigError("Retry(retry=) cannot look at results: raise an exception to retry")

    def decide(self, error: BaseException, attempts: int, spent: float) -> float | Reason:
        """Seconds to wait after failure number `attempts`, or the reason to stop trying."""
        state = RetryCallState(_RETRYING, None, (), {})
        state.attempt_number = attempts
        state.set_exception((type(error), error, error.__traceback__))
        state.start_time, state.outcome_timestamp = 0.0, spent
        if not self.retry(state):
            return Reason.UNRETRYABLE
        state.upcoming_sleep = seconds(self.wait(state))
        return Reason.EXHAUSTED if self.stop(state) else state.upcoming_sleep


def _parts(strategy: Any) -> Iterator[Any]:
    yield strategy
    for attribute in ("retries", "stops", "wait_funcs", "strategies"):
        for part in getattr(strategy, attribute, ()):
            yield from _parts(part)
