"""taskq_sa, through its public API and at its default settings."""

import logging
from collections.abc import Callable
from typing import Any

# A worker would load these as it starts. Imports stay off the clock for every queue.
import asyncpg  # noqa: F401
import uvloop  # noqa: F401

from benchmarks.programs.protocol import Countdown, serve, url, versions
from taskq_sa import Actor, Client, Worker, actor


def noop_actor(tick: Callable[[], None] = lambda: None) -> Actor[[], None]:
    @actor(name="noop")
    async def noop() -> None:
        tick()

    return noop


def describe() -> dict[str, Any]:
    return {"versions": versions("taskq-sa", "sqlalchemy", "asyncpg", "uvloop"), "settings": {}}


def install() -> None:
    with Client(url()) as client:
        client.migrate()


def enqueue(jobs: int) -> None:
    noop = noop_actor()
    with Client(url()) as client:
        client.enqueue_many(noop.job() for _ in range(jobs))


def work(jobs: int, concurrency: int, **settings: Any) -> None:
    countdown = Countdown(jobs)
    noop = noop_actor(countdown.tick)
    noop.job()  # Loads the parts of pydantic that are imported on first use.
    logging.basicConfig(level=logging.ERROR)
    countdown.start()
    Worker(url(), [noop], concurrency=concurrency, **settings).run()


if __name__ == "__main__":
    serve(describe, install, enqueue, work)
