"""The loop that keeps a worker's slots full."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from taskq_sa._core import hints, reads
from taskq_sa._db.link import Link
from taskq_sa.worker.feed import Feed
from taskq_sa.worker.run import Run
from taskq_sa.worker.threads import report
from taskq_sa.worker.waits import wait_for

if TYPE_CHECKING:
    from taskq_sa.worker.runtime import Runtime

# A hint can arrive just before its commit, so polls follow it quickly and then slow down.
_FIRST_POLL, _POLL_GROWTH = 0.002, 3
_SOON = 1.0  # A worker that runs until idle waits for jobs that fall due within this.


class Claimer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._settings = runtime, runtime.settings
        options = {name: actor._options for name, actor in runtime.actors.items()}
        self._feed = Feed(runtime.tables, runtime.claimant, runtime.queues, options)
        self._hinted = asyncio.Event()
        self.room = asyncio.Event()  # Set when a slot frees or outcomes are written.

    def hint(self) -> None:
        self._feed.hurry()
        self.wake()

    def wake(self) -> None:
        self._hinted.set()

    async def run(self, until_idle: bool) -> None:
        runtime, delay, seemed_idle = self._runtime, _FIRST_POLL, False
        while not runtime.stopping:
            free = self._settings.concurrency - len(runtime.runner.active)
            if free <= 0 or runtime.ledger.doubts or runtime.writer.is_behind:
                self.room.clear()
                await self.room.wait()
                continue
            self._hinted.clear()
            was_busy = bool(runtime.ledger.runs)
            try:
                taken = await self._claim(free)
                if self._feed.routed_to:
                    queues, self._feed.routed_to = self._feed.routed_to, set()
                    await runtime.link.call(Link.run, hints.notify, runtime.tables, queues)
                    self.hint()
                if taken == free or self._feed.more:
                    delay, seemed_idle = _FIRST_POLL, False
                    continue
                if until_idle and not (taken or was_busy or self._hinted.is_set() or await self._work_is_coming()):
                    # A sweep may have run between the claim and that look, so claim once more.
                    if seemed_idle:
                        return
                    seemed_idle = True
                    continue
            except Exception as error:
                report("claim.failed", error)
                await asyncio.sleep(min(0.25, self._settings.poll_interval))
                taken = 0
            seemed_idle = False
            delay = _FIRST_POLL if taken else delay
            hinted = await wait_for(self._hinted, delay)
            delay = _FIRST_POLL if hinted else min(delay * _POLL_GROWTH, self._settings.poll_interval)

    async def _claim(self, limit: int) -> int:
        runtime, runs = self._runtime, None
        began = runtime.ledger.begin_claim()
        try:
            claimed = await runtime.link.call(Link.run, self._feed.take, limit)
            actors, clients, size = runtime.actors, runtime.clients, self._settings.max_payload_size
            runs = [Run(job, clients, actors[job.actor], size) for job in claimed]
        finally:
            if runs is None:
                self._feed.rewind()
            if not (accepted := runtime.ledger.end_claim(began, runs)):
                runtime.heartbeat.wake()
        if accepted:
            runtime.runner.start(runs)
        return len(runs)

    async def _work_is_coming(self) -> bool:
        runtime = self._runtime
        given = runtime.tables, list(runtime.actors), runtime.queues, _SOON
        return await runtime.link.call(lambda link: link.run(reads.work_is_coming, *given))
