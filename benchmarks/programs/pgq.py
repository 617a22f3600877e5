"""PgQueuer, through its documented API, on its default tables, which are durable.

A pool of 5 beat pools of 2, 3 and 10, and no batch clearly beat half the concurrency. Its rate is level from a
concurrency of 400 to 2,000, and lower at 5,000. A producer holds one connection, which spares it a pool's work.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import asyncpg
import psycopg
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Job, Queries, QueueManager
from pgqueuer.db import SyncPsycopgDriver
from pgqueuer.queries import SyncQueries

from benchmarks.programs.protocol import Calls, Countdown, repeat, repeat_async, serve, url, versions

POOL_SIZE = 5


def describe() -> dict[str, Any]:
    settings = {"pool_size": POOL_SIZE, "batch_size": "half the concurrency", "producer": "one held connection"}
    return {"versions": versions("pgqueuer", "asyncpg", "psycopg", "uvloop"), "settings": settings}


def install() -> None:
    _call(Queries.install, 1)


def enqueue(jobs: int, calls: Calls = 1) -> dict[str, Any]:
    return _call(lambda queries: queries.enqueue(["noop"] * jobs, [None] * jobs, [0] * jobs), calls)


def enqueue_async(calls: Calls) -> dict[str, Any]:
    return _call(lambda queries: queries.enqueue("noop", None), calls)


def enqueue_sync(calls: Calls) -> dict[str, Any]:
    with psycopg.connect(url(), autocommit=True) as conn:
        queries = SyncQueries(SyncPsycopgDriver(conn))
        return repeat(lambda: queries.enqueue("noop", None), calls)


def work(
    jobs: int,
    concurrency: int,
    threads: bool = False,
    timed: bool = False,
    pool_size: int = POOL_SIZE,
    batch_size: int | None = None,
) -> None:
    """The default batch is the largest that PgQueuer allows at this concurrency."""
    countdown = Countdown(jobs, timed)

    async def noop(job: Job) -> None:
        countdown.tick()

    async def in_thread(job: Job) -> None:
        await asyncio.to_thread(countdown.tick)  # PgQueuer refuses a plain function, and advises this.

    async def main() -> None:
        async with asyncpg.create_pool(url(), min_size=pool_size, max_size=pool_size) as pool:
            manager = QueueManager(Queries(AsyncpgPoolDriver(pool)))
            manager.entrypoint("noop")(in_thread if threads else noop)
            await manager.run(batch_size=batch_size or concurrency // 2, max_concurrent_tasks=concurrency)

    countdown.start()
    uvloop.run(main())


def _call(call: Callable[[Queries], Awaitable[object]], calls: Calls) -> dict[str, Any]:
    async def main() -> dict[str, Any]:
        queries = Queries(AsyncpgDriver(await asyncpg.connect(url())))
        return await repeat_async(lambda: call(queries), calls)

    return uvloop.run(main())


if __name__ == "__main__":
    serve(describe, install, enqueue, enqueue_async, enqueue_sync, work)
