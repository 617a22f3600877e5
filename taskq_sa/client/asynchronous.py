"""The client for async applications: the same operations, run through SQLAlchemy's greenlet bridge."""

from collections.abc import Iterable
from typing import Any, Self, TypeVar, Unpack

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.util import greenlet_spawn

from taskq_sa._core import control
from taskq_sa._core.filters import JobFilter
from taskq_sa._policy.options import JobOptions
from taskq_sa.actors import Call
from taskq_sa.client.database import Database
from taskq_sa.client.handles import AsyncJobHandle
from taskq_sa.client.operations import JobId, Operations, listed
from taskq_sa.client.transactions import AsyncTx, unwrap
from taskq_sa.models import Attempt, Job
from taskq_sa.settings import ClientSettings, client_settings

R = TypeVar("R")


class AsyncClient:
    """`Client`, awaited. It may be used from more than one event loop."""

    def __init__(
        self,
        url_or_engine: str | sa.URL | AsyncEngine | None = None,
        *,
        schema: str | None = None,
        **settings: Unpack[ClientSettings],
    ) -> None:
        self._operations = Operations(Database(url_or_engine, client_settings(schema, settings), asynchronous=True))

    async def migrate(self) -> list[str]:
        return await greenlet_spawn(self._operations.migrate)

    async def enqueue(
        self, call: Call[R], *, tx: AsyncTx | None = None, **options: Unpack[JobOptions]
    ) -> AsyncJobHandle[R]:
        return (await self.enqueue_many([call], tx=tx, **options))[0]

    async def enqueue_many(
        self, calls: Iterable[Call[R]], *, tx: AsyncTx | None = None, **options: Unpack[JobOptions]
    ) -> list[AsyncJobHandle[R]]:
        enqueued = await greenlet_spawn(self._operations.enqueue, listed(calls), unwrap(tx, asynchronous=True), options)
        return [AsyncJobHandle(self._operations, *job) for job in enqueued]

    async def get(self, job_id: JobId) -> Job:
        return await greenlet_spawn(self._operations.get, job_id)

    async def handle(self, job_id: JobId) -> AsyncJobHandle[Any]:
        return AsyncJobHandle(self._operations, str((await self.get(job_id)).id), False, None)

    async def attempts(self, job_id: JobId) -> list[Attempt]:
        return await greenlet_spawn(self._operations.attempts, job_id)

    async def jobs(self, *, limit: int = 100, before: JobId | None = None, **where: Unpack[JobFilter]) -> list[Job]:
        return await greenlet_spawn(self._operations.jobs, where, before, limit)

    async def count(self, **where: Unpack[JobFilter]) -> int:
        return await greenlet_spawn(self._operations.count, where)

    async def cancel(self, job_id: JobId, *, tx: AsyncTx | None = None) -> bool:
        return await greenlet_spawn(
            self._operations.control.change_one, control.cancel, job_id, unwrap(tx, asynchronous=True)
        )

    async def cancel_where(self, *, tx: AsyncTx | None = None, **where: Unpack[JobFilter]) -> int:
        return await greenlet_spawn(
            self._operations.control.change_all, control.cancel, where, unwrap(tx, asynchronous=True)
        )

    async def retry(self, job_id: JobId, *, tx: AsyncTx | None = None) -> bool:
        return await greenlet_spawn(
            self._operations.control.change_one, control.retry, job_id, unwrap(tx, asynchronous=True)
        )

    async def retry_where(self, *, tx: AsyncTx | None = None, **where: Unpack[JobFilter]) -> int:
        return await greenlet_spawn(
            self._operations.control.change_all, control.retry, where, unwrap(tx, asynchronous=True)
        )

    async def close(self) -> None:
        await greenlet_spawn(self._operations.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
