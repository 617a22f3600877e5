"""The worker: the owner of loops, threads and signals."""

from taskq_sa.worker.worker import Worker

__all__ = ["Worker"]
