"""The client for sync applications."""

from collections.abc import Iterable
from typing import Any, Self, TypeVar, Unpack

import sqlalchemy as sa

from taskq_sa._core import control
from taskq_sa._core.filters import JobFilter
from taskq_sa._policy.options import JobOptions
from taskq_sa.actors import Call
from taskq_sa.client.database import Database
from taskq_sa.client.handles import JobHandle
from taskq_sa.client.operations import JobId, Operations, listed
from taskq_sa.client.transactions import Tx, unwrap
from taskq_sa.models import Attempt, Job
from taskq_sa.settings import ClientSettings, client_settings

R = TypeVar("R")


class Client:
    """Enqueues and reads jobs. It connects on first use, and is safe to share between threads and across a fork."""

    def __init__(
        self,
        url_or_engine: str | sa.URL | sa.Engine | None = None,
        *,
        schema: str | None = None,
        **settings: Unpack[ClientSettings],
    ) -> None:
        self._operations = Operations(Database(url_or_engine, client_settings(schema, settings), asynchronous=False))

    def migrate(self) -> list[str]:
        """Create or upgrade the schema. Returns the revisions that were applied."""
        return self._operations.migrate()

    def enqueue(self, call: Call[R], *, tx: Tx | None = None, **options: Unpack[JobOptions]) -> JobHandle[R]:
        """Add a job. With `tx` it commits or rolls back with that transaction; without, it commits at once."""
        return self.enqueue_many([call], tx=tx, **options)[0]

    def enqueue_many(
        self, calls: Iterable[Call[R]], *, tx: Tx | None = None, **options: Unpack[JobOptions]
    ) -> list[JobHandle[R]]:
        """Add all of the jobs or none. The handles are in the order of `calls`."""
        enqueued = self._operations.enqueue(listed(calls), unwrap(tx, asynchronous=False), options)
        return [JobHandle(self._operations, *job) for job in enqueued]

    def get(self, job_id: JobId) -> Job:
        """The job as it is now. Raises `JobNotFound`."""
        return self._operations.get(job_id)

    def handle(self, job_id: JobId) -> JobHandle[Any]:
        """A handle for an existing job, whose result is plain JSON. Raises `JobNotFound`."""
        return JobHandle(self._operations, str(self.get(job_id).id), False, None)

    def attempts(self, job_id: JobId) -> list[Attempt]:
        """The job's finished runs, oldest first, with their tracebacks."""
        return self._operations.attempts(job_id)

    def jobs(self, *, limit: int = 100, before: JobId | None = None, **where: Unpack[JobFilter]) -> list[Job]:
        """Matching jobs, newest first. For the next page, pass the last one's id as `before`."""
        return self._operations.jobs(where, before, limit)

    def count(self, **where: Unpack[JobFilter]) -> int:
        """How many jobs match."""
        return self._operations.count(where)

    def cancel(self, job_id: JobId, *, tx: Tx | None = None) -> bool:
        """Cancel a waiting job, or ask a running one to stop. False if it has ended or was already asked."""
        return self._operations.control.change_one(control.cancel, job_id, unwrap(tx, asynchronous=False))

    def cancel_where(self, *, tx: Tx | None = None, **where: Unpack[JobFilter]) -> int:
        """Cancel all jobs that match. Returns how many that changed."""
        return self._operations.control.change_all(control.cancel, where, unwrap(tx, asynchronous=False))

    def retry(self, job_id: JobId, *, tx: Tx | None = None) -> bool:
        """Run a scheduled job now, or one that ended without success once more. False for any other."""
        return self._operations.control.change_one(control.retry, job_id, unwrap(tx, asynchronous=False))

    def retry_where(self, *, tx: Tx | None = None, **where: Unpack[JobFilter]) -> int:
        """Retry all jobs that match. Returns how many that changed."""
        return self._operations.control.change_all(control.retry, where, unwrap(tx, asynchronous=False))

    def close(self) -> None:
        """Close the client's own connections. An engine that was passed in is left alone."""
        self._operations.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
