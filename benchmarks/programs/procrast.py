"""Procrastinate, through its documented API, on its default tables, which are durable.

It fetches one job at a time, so concurrency hardly matters. A pool of 2 beat pools of 1, 3, 4 and 10.
"""

import logging
from collections.abc import Callable
from typing import Any

import uvloop
from procrastinate import App, PsycopgConnector, SyncPsycopgConnector
from procrastinate.tasks import Task

from benchmarks.programs.protocol import Calls, Countdown, repeat, repeat_async, serve, url, versions

POOL_SIZE = 2


def describe() -> dict[str, Any]:
    settings = {"pool_size": POOL_SIZE, "autocommit": True, "bulk": "batch_defer"}
    return {"versions": versions("procrastinate", "psycopg", "psycopg-pool", "uvloop"), "settings": settings}


def install() -> None:
    with App(connector=SyncPsycopgConnector(conninfo=url())).open() as app:
        app.schema_manager.apply_schema()


def enqueue(jobs: int, calls: Calls = 1) -> dict[str, Any]:
    return _call(lambda noop: noop.batch_defer(*({} for _ in range(jobs))), calls)


def enqueue_async(calls: Calls) -> dict[str, Any]:
    async def main() -> dict[str, Any]:
        async with _app(1).open_async() as app:
            return await repeat_async(app.task(name="noop")(lambda: None).defer_async, calls)

    return uvloop.run(main())


def enqueue_sync(calls: Calls) -> dict[str, Any]:
    return _call(lambda noop: noop.defer(), calls)


def work(jobs: int, concurrency: int, threads: bool = False, timed: bool = False, pool_size: int = POOL_SIZE) -> None:
    countdown = Countdown(jobs, timed)

    async def noop() -> None:
        countdown.tick()

    def in_thread() -> None:
        countdown.tick()

    async def main() -> None:
        async with _app(pool_size).open_async() as app:
            app.task(name="noop")(in_thread if threads else noop)
            await app.run_worker_async(concurrency=concurrency)

    countdown.start()
    uvloop.run(main())


def _autocommit(conn: Any) -> Any:
    """Each of its operations is one statement, so this only saves a BEGIN and a COMMIT."""
    return conn.set_autocommit(True)


def _app(pool_size: int) -> App:
    connector = PsycopgConnector(conninfo=url(), min_size=pool_size, max_size=pool_size, configure=_autocommit)
    return App(connector=connector)


def _call(call: Callable[[Task], object], calls: Calls) -> dict[str, Any]:
    connector = SyncPsycopgConnector(conninfo=url(), min_size=1, configure=_autocommit)
    with App(connector=connector).open() as app:
        noop = app.task(name="noop")(lambda: None)
        return repeat(lambda: call(noop), calls)


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)  # It warns about an app that is made in a script.
    serve(describe, install, enqueue, enqueue_async, enqueue_sync, work)
