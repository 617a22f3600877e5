"""Standing for leader, and giving each chore its turn: cron on every worker, the sweeps on the leader."""

from __future__ import annotations

import logging
import time
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

from taskq_sa._core import hints, leader, snapshots, sweeps, timers
from taskq_sa._db import faults
from taskq_sa._db.link import Link
from taskq_sa._log import log, log_sparingly
from taskq_sa._policy.outcomes import PAST_DEADLINE
from taskq_sa._policy.stamps import Snapshot
from taskq_sa._telemetry import catalogue as m
from taskq_sa.worker import retention, samplers
from taskq_sa.worker.chores import CRON, GATES, PROMOTION, Chore
from taskq_sa.worker.cron import Scheduler
from taskq_sa.worker.sweeps import Action, DueSweep
from taskq_sa.worker.threads import Repeater

if TYPE_CHECKING:
    from taskq_sa.worker.runtime import Runtime

_NAMES = {timers.DELAY: PROMOTION, timers.LEASE: "expired_locks", timers.DEADLINE: "deadline_exceeded"}
_HEAD_START = 5  # In sweep intervals.
_SHORTEST_REST = 0.02  # Jobs that fall due close together share a pass.


class Maintenance(Repeater):
    name = "maintenance"

    def __init__(self, runtime: Runtime) -> None:
        t, settings, metrics = runtime.tables, runtime.settings, runtime.metrics
        self._interval = min(settings.sweep_interval, settings.heartbeat_interval)
        self._election_interval = min(self._interval, 1.0)
        timeout, size = settings.sweep_statement_timeout, settings.sweep_batch_size
        # A chore that meets somebody's lock gives way soon, since the others wait for this connection.
        link = Link(runtime.engine, timeout, idle_timeout=settings.idle_timeout, lock_timeout=timeout / 10)
        super().__init__(link, retry_after=self._election_interval)
        self._runtime = runtime
        self._was_elected = False
        self._stand_at = self._leads_until = 0.0
        self._began = time.monotonic()
        self._lost_at: float | None = None
        self._reconnected_at: datetime | None = None
        self._snapshot: Snapshot | None = None  # The sweeps of one round share it.
        actions: dict[timers.Timer, Action] = {
            timers.DELAY: lambda link, ids: link.run(sweeps.promote, t, ids),
            timers.LEASE: lambda link, ids: link.transact(sweeps.reclaim, t, ids, settings, self._reconnected_at),
            timers.DEADLINE: lambda link, ids: link.transact(sweeps.expire, t, ids),
        }
        cron = self.scheduler = Scheduler(runtime, partial(self.hurry, CRON))
        chores = [Chore(CRON, cron.step, settings.sweep_interval, settings.cron_tick_limit, metrics, cron.failed)]
        for timer, action in actions.items():
            sweep = DueSweep(t, settings, timer, action)
            chores.append(
                Chore(_NAMES[timer], partial(self._sweep, timer, sweep), self._interval, size, metrics, sweep.rewind)
            )
        chores.append(Chore(GATES, runtime.waker.sweep, settings.sweep_interval, size, metrics))
        self._unhurried = retention.chores(t, settings, metrics)
        chores += self._unhurried + samplers.chores(settings, metrics)
        self.chores = {chore.name: chore for chore in chores}

    @property
    def leads(self) -> bool:
        """A leader that is cut off knows that its lease has lapsed, though nobody can tell it."""
        return time.monotonic() < self._leads_until

    @property
    def duties(self) -> list[Chore]:
        return list(self.chores.values()) if self.leads else [self.chores[CRON]]

    def hurry(self, name: str) -> None:
        """From any thread."""
        self.chores[name].hurry()
        self.wake()

    def step(self) -> float:
        """One round: a batch of each chore that is due, so that none can starve another."""
        if self._lost_at is not None:
            now = self.link.run(snapshots.read, self._runtime.tables).now
            if time.monotonic() - self._lost_at > self._runtime.settings.heartbeat_interval:
                self._reconnected_at = now
            self._lost_at = None
        self._snapshot = None
        for chore in self.chores.values():
            self._began = time.monotonic()
            if self._began >= self._stand_at:
                self._stand()
            # One that is almost due joins in, so that an idle worker wakes once for all of them.
            is_due = chore.due_at <= self._began + (_SHORTEST_REST if chore.name not in (CRON, PROMOTION) else 0)
            if is_due and (self.leads or chore.name == CRON) and not self._stopping:
                chore.run(self.link)
        return max(0.0, min(self._stand_at, *(chore.due_at for chore in self.duties)) - time.monotonic())

    def failed(self) -> None:
        if self._lost_at is None and not self.link.is_open:
            self._lost_at = self._began

    def last_step(self) -> None:
        if self._was_elected:
            self._leads_until = 0.0
            self.link.run(leader.resign, self._runtime.tables, self._runtime.profile.id)
        self.scheduler.stop(self.link)

    def _stand(self) -> None:
        runtime, lease = self._runtime, self._runtime.settings.leader_lease
        runtime.metrics.add(m.ELECTIONS, 1)
        try:
            leads = self.link.run(leader.lead, runtime.tables, runtime.profile.id, lease)
        except Exception as error:
            if not faults.is_timeout(error):
                raise
            leads = False
            runtime.metrics.add(m.LEADER_CONTENTION, 1, "maintenance_leader")
            log_sparingly(logging.WARNING, "leader.locked", "another transaction holds maintenance_leader")
        self._leads_until = self._began + lease if leads else 0.0
        self._stand_at = self._began + lease / 4 if leads else time.monotonic() + self._election_interval
        if leads != self._was_elected:
            log(logging.INFO, "leader.elected" if leads else "leader.deposed", worker_id=runtime.profile.id)
            # A new leader's first moments go to the jobs that wait, unless it may be gone by then.
            head_start = 0 if runtime.until_idle else _HEAD_START * runtime.settings.sweep_interval
            for chore in self.chores.values():
                if chore.name != CRON:
                    chore.begin(head_start if chore in self._unhurried else 0)
        self._was_elected = leads

    def _sweep(self, timer: timers.Timer, sweep: DueSweep, link: Link, size: int) -> float:
        runtime = self._runtime
        snapshot = self._snapshot = self._snapshot or link.run(snapshots.read, runtime.tables)
        if swept := sweep.run(link, snapshot, size):
            runtime.soon(runtime.claimer.wake)
            if timer is not timers.DELAY:
                self._free_places(timer, swept)
            link.run(hints.notify, runtime.tables, [hints.ALL_QUEUES])
        if sweep.more:
            return 0
        if timer is not timers.DELAY:
            return self._interval
        return max(link.run(timers.next_due_in, runtime.tables, timer, snapshot.now, self._interval), _SHORTEST_REST)

    def _free_places(self, timer: timers.Timer, jobs: list[sweeps.Swept]) -> None:
        meters = self._runtime.meters
        (meters.reclaimed if timer is timers.LEASE else meters.expired)(jobs)
        for job in jobs:
            if timer is timers.LEASE:
                level = logging.ERROR if job.status in ("crashed", "failed") else logging.WARNING
                log(level, "job.reclaimed", "its lease ran out", job_id=job.id, actor=job.actor, status=job.status)
            else:
                log(logging.ERROR, "job.failed", ": ".join(PAST_DEADLINE[:2]), job_id=job.id, actor=job.actor)
        rules = self._runtime.config.viewer.rules
        gates = {gate for job in jobs for gate in rules.places_of(job.actor, job.queue, job.lock_key)}
        self._runtime.waker.wake(self.link, gates)
