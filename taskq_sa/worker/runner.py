"""Starting claimed jobs in their slots: async actors on the loop, sync actors in threads."""

import asyncio
import contextvars
import logging
from collections.abc import Callable
from functools import partial

from taskq_sa._log import log
from taskq_sa._policy.outcomes import Outcome
from taskq_sa.worker.run import Run
from taskq_sa.worker.threads import JobThreads, report


class Runner:
    def __init__(self, finished: Callable[[Run, Outcome], None]) -> None:
        self._finished = finished
        self._loop = asyncio.get_running_loop()
        self._threads = JobThreads()
        self.active: dict[Run, asyncio.Task[None] | None] = {}

    def start(self, runs: list[Run]) -> None:
        for run in runs:
            if run.declared._is_async:
                self.active[run] = self._loop.create_task(self._run(run))
                continue
            self.active[run] = None
            try:
                self._threads.submit(partial(contextvars.copy_context().run, run.call), partial(self._end, run))
            except RuntimeError as error:  # The system has no thread to give.
                report("job.not_started", error)
                self._loop.call_later(1, self._end, run, run.outcome("released"))

    def lose(self, run: Run) -> None:
        """The job is somebody else's now. Whatever this run still does is not recorded."""
        if run in self.active:
            log(logging.WARNING, "job.lease_lost", job_id=run.claimed.id, actor=run.actor)
            if task := self.active[run]:
                task.cancel()

    def close(self) -> None:
        self._threads.close()

    async def _run(self, run: Run) -> None:
        self._end(run, await run.acall())

    def _end(self, run: Run, outcome: Outcome) -> None:
        run.is_over = True
        del self.active[run]
        self._finished(run, outcome)
