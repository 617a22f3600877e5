"""The two clients. They own transactions and nothing else."""

from taskq_sa.client.asynchronous import AsyncClient
from taskq_sa.client.blocking import Client
from taskq_sa.client.handles import AsyncJobHandle, JobHandle

__all__ = ["AsyncClient", "AsyncJobHandle", "Client", "JobHandle"]
