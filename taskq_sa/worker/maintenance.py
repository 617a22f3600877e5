"""Standing for leader, and running the sweeps while this worker leads."""

from __future__ import annotations

import logging
import time
from typing import TYPE_CHECKING

from taskq_sa._core import hints, leader, snapshots, sweeps, timers
from taskq_sa._db.link import Link
from taskq_sa._log import log
from taskq_sa.worker.sweeps import DueSweep
from taskq_sa.worker.threads import Repeater

if TYPE_CHECKING:
    from taskq_sa.worker.runtime import Runtime

_SHORTEST_REST = 0.02  # Jobs that fall due close together share a pass.


class Maintenance(Repeater):
    name = "maintenance"

    def __init__(self, runtime: Runtime) -> None:
        t, settings = runtime.tables, runtime.settings
        self._election_interval = min(settings.sweep_interval, settings.heartbeat_interval, 1.0)
        link = Link(runtime.engine, settings.sweep_statement_timeout, idle_timeout=settings.lock_lease / 3)
        super().__init__(link, retry_after=self._election_interval)
        self._runtime = runtime
        self._renew_at: float | None = None  # None while another worker leads.
        self._promotion = DueSweep(t, settings, timers.DELAY, lambda link, ids: link.run(sweeps.promote, t, ids))
        self._reclaim = DueSweep(
            t, settings, timers.LEASE, lambda link, ids: link.transact(sweeps.reclaim, t, ids, settings.max_crashes)
        )

    def step(self) -> float:
        if not self._leads():
            return self._election_interval
        t, settings = self._runtime.tables, self._runtime.settings
        snapshot = self.link.run(snapshots.read, t)
        promoted = self._promotion.run(self.link, snapshot)
        reclaimed = self._reclaim.run(self.link, snapshot)
        for job in reclaimed:
            level, event = (
                (logging.ERROR, "job.crashed") if job.status == "crashed" else (logging.WARNING, "job.reclaimed")
            )
            log(level, event, "its lease ran out", job_id=job.id, actor=job.actor)
        if promoted or reclaimed:
            self._runtime.soon(self._runtime.claimer.hint)
            self.link.run(hints.notify, t, [hints.ALL_QUEUES])
        if self._promotion.more or self._reclaim.more:
            return 0
        longest = min(settings.sweep_interval, settings.heartbeat_interval)
        return max(self.link.run(timers.next_due_in, t, timers.DELAY, snapshot.now, longest), _SHORTEST_REST)

    def failed(self) -> None:
        self._promotion.rewind()
        self._reclaim.rewind()

    def last_step(self) -> None:
        if self._renew_at is not None:
            self.link.run(leader.resign, self._runtime.tables, self._runtime.profile.id)

    def _leads(self) -> bool:
        runtime, now = self._runtime, time.monotonic()
        led = self._renew_at is not None
        if self._renew_at is not None and now < self._renew_at:
            return True
        leads = self.link.run(leader.lead, runtime.tables, runtime.profile.id, runtime.settings.leader_lease)
        self._renew_at = now + runtime.settings.leader_lease / 4 if leads else None
        if leads != led:
            log(logging.INFO, "leader.elected" if leads else "leader.deposed", worker_id=runtime.profile.id)
            self.failed()  # Another leader's time has left the cursors far behind.
        return leads
