"""PgQueuer, through its documented API, on its default tables, which are durable."""

from typing import Any

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Job, Queries, QueueManager

from benchmarks.programs.protocol import Countdown, serve, url, versions

POOL_SIZE = 5


def describe() -> dict[str, Any]:
    settings = {"pool_size": POOL_SIZE, "batch_size": "half the concurrency"}
    return {"versions": versions("pgqueuer", "asyncpg", "uvloop"), "settings": settings}


def install() -> None:
    async def main() -> None:
        await Queries(AsyncpgDriver(await asyncpg.connect(url()))).install()

    uvloop.run(main())


def enqueue(jobs: int) -> None:
    async def main() -> None:
        await Queries(AsyncpgDriver(await asyncpg.connect(url()))).enqueue(["noop"] * jobs, [None] * jobs, [0] * jobs)

    uvloop.run(main())


def work(jobs: int, concurrency: int, pool_size: int = POOL_SIZE, batch_size: int | None = None) -> None:
    """The default batch is the largest that PgQueuer allows at this concurrency."""
    countdown = Countdown(jobs)

    async def noop(job: Job) -> None:
        countdown.tick()

    async def main() -> None:
        async with asyncpg.create_pool(url(), min_size=pool_size, max_size=pool_size) as pool:
            manager = QueueManager(Queries(AsyncpgPoolDriver(pool)))
            manager.entrypoint("noop")(noop)
            await manager.run(batch_size=batch_size or concurrency // 2, max_concurrent_tasks=concurrency)

    countdown.start()
    uvloop.run(main())


if __name__ == "__main__":
    serve(describe, install, enqueue, work)
