"""What a running job can see and do."""

from __future__ import annotations

import json
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol
from uuid import UUID

from taskq_sa import _checks
from taskq_sa._checks import Duration
from taskq_sa.errors import NoCurrentJob

if TYPE_CHECKING:
    from taskq_sa._core.claim import Claimed
    from taskq_sa.client import AsyncClient, Client


class Snooze(BaseException):
    """Raise it in a job to run again after `delay`, spending no attempt. `except Exception` does not catch it."""

    def __init__(self, delay: Duration) -> None:
        self.delay = _checks.seconds("Snooze delay", delay)
        super().__init__(self.delay)


class Host(Protocol):
    """What a job needs from the process that runs it."""

    @property
    def client(self) -> Client: ...
    @property
    def aclient(self) -> AsyncClient: ...


class JobContext:
    """The running job, as `current_job()` returns it."""

    __slots__ = ("_claimed", "_host", "_metadata")

    def __init__(self, claimed: Claimed, host: Host) -> None:
        self._claimed, self._host = claimed, host
        self._metadata: dict[str, Any] | None = None

    @property
    def id(self) -> UUID:
        return UUID(self._claimed.id)

    @property
    def actor(self) -> str:
        return self._claimed.actor

    @property
    def queue(self) -> str:
        return self._claimed.queue

    @property
    def attempt(self) -> int:
        """1 on the first run. A failure or a crash raises it; a snooze does not."""
        return self._claimed.attempt

    @property
    def max_attempts(self) -> int:
        return self._claimed.max_attempts

    @property
    def metadata(self) -> dict[str, Any]:
        if self._metadata is None:
            self._metadata = json.loads(self._claimed.metadata)
        return self._metadata

    @property
    def client(self) -> Client:
        """A client for the worker's database, for sync actors."""
        return self._host.client

    @property
    def aclient(self) -> AsyncClient:
        """A client for the worker's database, for async actors."""
        return self._host.aclient

    def __repr__(self) -> str:
        return f"<JobContext {self.actor} {self.id} attempt {self.attempt}>"


running: ContextVar[JobContext] = ContextVar("taskq_sa.job")


def current_job() -> JobContext:
    """The job that this code runs in."""
    try:
        return running.get()
    except LookupError:
        raise NoCurrentJob(
            "current_job() works only inside a job that a worker runs, not in an actor that is called directly; "
            "a thread that the job starts needs contextvars.copy_context()"
        ) from None
