"""Awa, through its documented API, on its queue-storage engine, whose tables are durable."""

import asyncio
from dataclasses import dataclass
from typing import Any

import awa
import uvloop

from benchmarks.programs.protocol import Calls, Countdown, repeat, repeat_async, serve, url, versions

POOL_SIZE, CLAIMERS = 10, 1


@dataclass
class Noop:
    pass


def describe() -> dict[str, Any]:
    settings = {"max_connections": POOL_SIZE, "claimers": CLAIMERS, "bulk": "enqueue_many_copy"}
    return {"versions": versions("awa-pg", "uvloop"), "settings": settings}


def install() -> None:
    with awa.Client(url()) as client:
        client.migrate()
        client.install_queue_storage()  # Or jobs enqueued before a worker's first start go to the older engine.


def enqueue(jobs: int, calls: Calls = 1) -> dict[str, Any]:
    with awa.Client(url()) as client:
        return repeat(lambda: client.enqueue_many_copy([Noop() for _ in range(jobs)]), calls)


def enqueue_async(calls: Calls) -> dict[str, Any]:
    async def main() -> dict[str, Any]:
        async with awa.AsyncClient(url()) as client:
            return await repeat_async(lambda: client.insert(Noop()), calls)

    return uvloop.run(main())


def enqueue_sync(calls: Calls) -> dict[str, Any]:
    with awa.Client(url()) as client:
        return repeat(lambda: client.insert(Noop()), calls)


def work(
    jobs: int, concurrency: int, timed: bool = False, pool_size: int = POOL_SIZE, claimers: int = CLAIMERS, **queue: Any
) -> None:
    countdown = Countdown(jobs, timed)

    async def noop(job: awa.Job) -> None:
        countdown.tick()

    async def main() -> None:
        client = awa.AsyncClient(url(), max_connections=pool_size)
        client.task(Noop)(noop)
        await client.start([{"name": "default", "max_workers": concurrency, "claimers": claimers, **queue}])
        await asyncio.Event().wait()

    countdown.start()
    uvloop.run(main())


if __name__ == "__main__":
    serve(describe, install, enqueue, enqueue_async, enqueue_sync, work)
