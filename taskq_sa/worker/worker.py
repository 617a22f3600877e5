"""The `Worker` that users make."""

import asyncio
import gc
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Self, Unpack

from taskq_sa._db import engines
from taskq_sa.errors import ConfigurationError
from taskq_sa.settings import WorkerSettings, database_url, worker_settings
from taskq_sa.worker.discovery import ActorSource, find_actors
from taskq_sa.worker.runtime import Plan, Runtime


class Worker:
    """Runs the jobs of the given actors. `actors` may also hold modules or packages, or their names.

    With no `queues`, it serves those that its actors declare.
    """

    def __init__(
        self,
        url_or_engine: engines.Source | None = None,
        actors: ActorSource | Iterable[ActorSource] = (),
        *,
        queues: str | Iterable[str] | None = None,
        concurrency: int | None = None,
        schema: str | None = None,
        **settings: Unpack[WorkerSettings],
    ) -> None:
        if isinstance(queues, Iterable) and not isinstance(queues, str):
            queues = list(queues) or None
        checked = worker_settings({**settings, "queues": queues, "concurrency": concurrency, "schema": schema})
        found = find_actors(actors)
        source = database_url() if url_or_engine is None else url_or_engine
        engine = engines.engine_for(source, checked, asynchronous=True)
        listen_engine = engine
        if checked.listen_url is not None:
            listen_engine = engines.engine_for(checked.listen_url, checked, asynchronous=True)
        served = list(checked.queues) or sorted({actor.queue for actor in found.values()})
        self._plan = Plan(source, engine, listen_engine, checked, found, served)
        self._runtime: Runtime | None = None
        self._stop_requested = False

    def run(self, *, until_idle: bool = False) -> None:
        """Work until SIGTERM, SIGINT or `stop()`, or until no job is due, then finish the running jobs."""
        if _in_a_loop():
            raise ConfigurationError("Worker.run() blocks; inside an event loop, use `async with worker`")
        with _signals_call(self.stop), _heap_frozen(), asyncio.Runner(loop_factory=_loop_factory()) as runner:
            loop = runner.get_loop()
            life = loop.create_task(self._live(until_idle))
            while not life.done():
                try:
                    loop.run_until_complete(life)
                except (SystemExit, KeyboardInterrupt):
                    # asyncio lets these out of any task that a job started. The job itself gets them too.
                    if life.done():
                        raise

    def stop(self) -> None:
        """Stop claiming and let the running jobs finish. Returns at once, and is safe from any thread."""
        self._stop_requested = True
        if runtime := self._runtime:
            runtime.soon(runtime.stop)

    async def __aenter__(self) -> Self:
        self._serving = asyncio.create_task(self._serve(await self._start(), False), name="taskq-worker")
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        await self._serving

    async def _live(self, until_idle: bool) -> None:
        await self._serve(await self._start(), until_idle)

    async def _start(self) -> Runtime:
        if self._runtime:
            raise ConfigurationError("this worker is already running")
        runtime = self._runtime = Runtime(self._plan)
        try:
            await runtime.register()
        except BaseException:
            self._runtime = None
            raise
        if self._stop_requested:
            runtime.stop()
        return runtime

    async def _serve(self, runtime: Runtime, until_idle: bool) -> None:
        try:
            await runtime.serve(until_idle)
        finally:
            self._runtime, self._stop_requested = None, False


@contextmanager
def _signals_call(stop: Callable[[], None]) -> Iterator[None]:
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: stop()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def _heap_frozen() -> Iterator[None]:
    """Keeps the garbage collector from walking all that was imported, which stalls the loop for tens of ms."""
    if gc.get_freeze_count():  # The application does this itself.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _in_a_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


def _loop_factory() -> Callable[[], asyncio.AbstractEventLoop] | None:
    try:
        import uvloop
    except ImportError:
        return None
    return uvloop.new_event_loop
