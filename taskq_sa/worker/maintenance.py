"""Standing for leader, and running the sweeps while this worker leads."""

from __future__ import annotations

import logging
import time
from datetime import datetime
from typing import TYPE_CHECKING

from taskq_sa._core import hints, leader, snapshots, sweeps, timers
from taskq_sa._db.link import Link
from taskq_sa._log import log
from taskq_sa._policy.outcomes import PAST_DEADLINE
from taskq_sa.worker.sweeps import Action, DueSweep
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
        self._began = time.monotonic()
        self._lost_at: float | None = None
        self._reconnected_at: datetime | None = None
        actions: dict[timers.Timer, Action] = {
            timers.DELAY: lambda link, ids: link.run(sweeps.promote, t, ids),
            timers.LEASE: lambda link, ids: link.transact(sweeps.reclaim, t, ids, settings, self._reconnected_at),
            timers.DEADLINE: lambda link, ids: link.transact(sweeps.expire, t, ids),
        }
        self._sweeps = {timer: DueSweep(t, settings, timer, action) for timer, action in actions.items()}

    def step(self) -> float:
        t, settings = self._runtime.tables, self._runtime.settings
        if self._lost_at is not None:
            now = self.link.run(snapshots.read, t).now
            if time.monotonic() - self._lost_at > settings.heartbeat_interval:
                self._reconnected_at = now
            self._lost_at = None
        self._began = time.monotonic()
        if not self._leads():
            return self._election_interval
        snapshot = self.link.run(snapshots.read, t)
        swept = {timer: sweep.run(self.link, snapshot) for timer, sweep in self._sweeps.items()}
        for job in swept[timers.LEASE]:
            level = logging.ERROR if job.status in ("crashed", "failed") else logging.WARNING
            log(level, "job.reclaimed", "its lease ran out", job_id=job.id, actor=job.actor, status=job.status)
        for job in swept[timers.DEADLINE]:
            log(logging.ERROR, "job.failed", ": ".join(PAST_DEADLINE[:2]), job_id=job.id, actor=job.actor)
        if any(swept.values()):
            self._runtime.soon(self._runtime.claimer.wake)
            self.link.run(hints.notify, t, [hints.ALL_QUEUES])
        rules, waker = self._runtime.config.viewer.rules, self._runtime.waker
        ended = swept[timers.LEASE] + swept[timers.DEADLINE]
        waker.wake(self.link, {gate for job in ended for gate in rules.places_of(job.actor, job.queue, job.lock_key)})
        gates_in = waker.sweep(self.link)
        if any(sweep.more for sweep in self._sweeps.values()):
            return 0
        longest = min(settings.sweep_interval, settings.heartbeat_interval, max(gates_in, 0))
        return max(self.link.run(timers.next_due_in, t, timers.DELAY, snapshot.now, longest), _SHORTEST_REST)

    def failed(self) -> None:
        if self._lost_at is None and not self.link.is_open:
            self._lost_at = self._began
        self._rewind()

    def _rewind(self) -> None:
        for sweep in self._sweeps.values():
            sweep.rewind()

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
            self._rewind()  # Another leader's time has left the cursors far behind.
        return leads
