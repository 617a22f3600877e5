"""The `Worker` that users make."""

import asyncio
import dataclasses
import gc
import math
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self, Unpack

from taskq_sa._db import engines
from taskq_sa._policy.stopping import KUBERNETES_GRACE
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
        if checked.supervisor_grace is None and os.environ.get("KUBERNETES_SERVICE_HOST"):
            checked = dataclasses.replace(checked, supervisor_grace=KUBERNETES_GRACE)
        found = find_actors(actors)
        source = database_url() if url_or_engine is None else url_or_engine
        engine = engines.engine_for(source, checked, asynchronous=True)
        listen_engine = engine
        if checked.listen_url is not None:
            listen_engine = engines.engine_for(checked.listen_url, checked, asynchronous=True)
        served = list(checked.queues) or sorted({actor.queue for actor in found.values()})
        self._plan = Plan(source, engine, listen_engine, checked, found, served)
        self._runtime: Runtime | None = None
        self._signals = 0
        self._gone_at = math.inf

    def run(self, *, until_idle: bool = False) -> None:
        """Work until SIGTERM, SIGINT or `stop()`, or until no job is due, then finish the running jobs.

        In the main thread the worker owns its process, and ends it if a job's code will not stop.
        """
        if _in_a_loop():
            raise ConfigurationError("Worker.run() blocks; inside an event loop, use `async with worker`")
        owns_process = threading.current_thread() is threading.main_thread()
        with (
            ExitStack() as stack,
            _signals_call(self._signalled),
            _heap_frozen(),
            asyncio.Runner(loop_factory=_loop_factory()) as runner,
        ):
            loop = runner.get_loop()
            life = loop.create_task(self._live(until_idle, owns_process, stack))
            while not life.done():
                try:
                    loop.run_until_complete(life)
                except (SystemExit, KeyboardInterrupt):
                    # asyncio lets these out of any task that a job started. The job itself gets them too.
                    if life.done():
                        raise

    def stop(self) -> None:
        """Stop claiming and let the running jobs finish. Returns at once, and is safe from any thread."""
        self._signals = self._signals or 1
        if runtime := self._runtime:
            runtime.shutdown.start_clock(at_once=self._signals > 1)
            runtime.soon(runtime.stop, "it was told to stop")

    async def __aenter__(self) -> Self:
        self._serving = asyncio.create_task(
            self._serve(await self._start(owns_process=False), False), name="taskq-worker"
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        try:
            await asyncio.shield(self._serving)
        except asyncio.CancelledError:
            self._signalled()  # The host has lost patience, which counts as a second signal.
            await self._serving
            raise
        finally:
            self._signals = 0

    def _signalled(self) -> None:
        self._signals += 1
        self.stop()

    async def _live(self, until_idle: bool, owns_process: bool, after_the_loop: ExitStack) -> None:
        runtime = await self._start(owns_process=owns_process)
        after_the_loop.callback(runtime.watchdog.stop)  # Closing the loop waits for what jobs left on it.
        await self._serve(runtime, until_idle)

    async def _start(self, *, owns_process: bool) -> Runtime:
        if self._runtime:
            raise ConfigurationError("this worker is already running")
        runtime = self._runtime = Runtime(self._plan, owns_process=owns_process)
        try:
            await runtime.register()
        except BaseException:
            self._runtime = None
            raise
        if self._signals:
            self.stop()
            runtime.stopping = True
        return runtime

    async def _serve(self, runtime: Runtime, until_idle: bool) -> None:
        try:
            await runtime.serve(until_idle)
        finally:
            self._runtime, self._signals, self._gone_at = None, 0, runtime.shutdown.gone_at


@contextmanager
def _signals_call(stop: Callable[[], None]) -> Iterator[None]:
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    _earlier_handlers.update({number: signal.signal(number, lambda *_: stop()) for number in numbers})
    try:
        yield
    finally:
        if numbers:
            _restore_signals()


def _restore_signals() -> None:
    while _earlier_handlers:
        number, handler = _earlier_handlers.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _after_fork() -> None:
    """A process that a job forks must still die of SIGTERM, as `multiprocessing` expects."""
    if _earlier_handlers:
        signal.set_wakeup_fd(-1)
        _restore_signals()


_earlier_handlers: dict[signal.Signals, Any] = {}
os.register_at_fork(after_in_child=_after_fork)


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
