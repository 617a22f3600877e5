"""Renewing a worker's leases."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import sqlalchemy as sa

from taskq_sa._core import finish, heartbeat
from taskq_sa._db.link import Link
from taskq_sa._policy.outcomes import Outcome
from taskq_sa.worker.threads import Repeater

if TYPE_CHECKING:
    from taskq_sa.worker.runtime import Runtime


class Heartbeat(Repeater):
    name = "heartbeat"

    def __init__(self, runtime: Runtime) -> None:
        interval = runtime.settings.heartbeat_interval
        super().__init__(Link(runtime.engine, max(interval, 1.0)), retry_after=min(interval / 2, 1.0))
        self._runtime = runtime

    def step(self) -> float:
        runtime, began = self._runtime, time.monotonic()
        if runs := list(runtime.ledger.runs.copy()):
            leases = self.link.run(heartbeat.renew, runtime.tables, runtime.claimant, [run.claimed for run in runs])
            for run in runs:
                if (run.claimed.id, run.claimed.claim_no) not in leases and not run.is_over:
                    runtime.soon(runtime.runner.lose, run)
        self.link.run(heartbeat.beat, runtime.tables, runtime.profile, runtime.settings.lock_lease)
        runtime.ledger.doubt_slow_claim()
        self._clear_doubts()
        return max(0.0, runtime.settings.heartbeat_interval - (time.monotonic() - began))

    def last_step(self) -> None:
        self._clear_doubts()
        self.link.run(heartbeat.goodbye, self._runtime.tables, self._runtime.profile.id)

    def _clear_doubts(self) -> None:
        doubts = self._runtime.ledger.doubts
        while doubts:
            self.link.transact(self._release_strays, doubts[0])
            doubts.popleft()
            self._runtime.soon(self._runtime.claimer.room.set)

    def _release_strays(self, conn: sa.Connection, since: float) -> None:
        runtime = self._runtime
        known = {(run.claimed.id, run.claimed.claim_no) for run in runtime.ledger.runs.copy()}
        claims = heartbeat.claimed_lately(conn, runtime.tables, runtime.claimant, time.monotonic() - since + 1)
        if strays := [Outcome(*claim, "released") for claim in claims if claim not in known]:
            finish.settle(conn, runtime.tables, runtime.profile.id, strays, runtime.settings.max_crashes)
