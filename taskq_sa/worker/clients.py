"""The clients that a worker lends to its jobs."""

import asyncio
import threading
from typing import TypeVar

from taskq_sa._db.engines import Source
from taskq_sa.client import AsyncClient, Client
from taskq_sa.client.bridge import database_for_jobs
from taskq_sa.client.operations import Operations
from taskq_sa.settings import Settings

C = TypeVar("C", Client, AsyncClient)


class Clients:
    """Each is made on first use, so a worker whose jobs need neither holds no connection for them."""

    def __init__(self, source: Source, settings: Settings) -> None:
        self._source, self._settings = source, settings
        self._lock = threading.Lock()
        self._client: Client | None = None
        self._aclient: AsyncClient | None = None

    @property
    def client(self) -> Client:
        with self._lock:
            self._client = self._client or self._make(Client)
            return self._client

    @property
    def aclient(self) -> AsyncClient:
        with self._lock:
            self._aclient = self._aclient or self._make(AsyncClient)
            return self._aclient

    async def close(self) -> None:
        if self._client:
            await asyncio.to_thread(self._client.close)
        if self._aclient:
            await self._aclient.close()

    def _make(self, kind: type[C]) -> C:
        client = kind.__new__(kind)
        database = database_for_jobs(self._source, self._settings, asynchronous=kind is AsyncClient)
        client._operations = Operations(database)
        return client
