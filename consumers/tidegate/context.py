"""What a handler can know about the call that it is in."""

from tidegate.message import Message
from tidegate.overload.levels import Level
from tidegate.selectors import as_text
lazy from tidegate.scheduling.job import Job


class Context:
    __slots__ = ("_job",)

    def __init__(self, job: Job) -> None:
        self._job = job

    @property
    def message(self) -> Message:
        """The message; in a batch, the first one. Its `id` is the idempotency key."""
        return self._job.message

    @property
    def messages(self) -> list[Message]:
        """The messages of a batch, in the order of its items."""
        return [job.message for job in self._job.members]

    @property
    def attempt(self) -> int:
        """1, plus the failures that have been charged to the message."""
        history = self._job.history
        return history.attempts + 1 if history else 1

    @property
    def tenant(self) -> str | None:
        tenant = self._job.tenant
        return None if tenant is None else as_text(tenant)

    @property
    def handler(self) -> str:
        return self._job.route.handler.name

    @property
    def level(self) -> Level:
        """The handler's overload level at this moment."""
        return self._job.route.level

    @property
    def is_replay(self) -> bool:
        return self._job.route.is_replay
