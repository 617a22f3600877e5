"""What the leader does to jobs whose time has come. Each checks again under a row lock, so two leaders are safe."""

from collections.abc import Collection
from functools import cache
from typing import NamedTuple

import sqlalchemy as sa

from taskq_sa._codec.failures import Failure
from taskq_sa._core import events, finish, timers
from taskq_sa._core.sql import STAMP, Select, const, id_list, values
from taskq_sa._core.tables import Tables
from taskq_sa._policy.outcomes import Outcome


class Swept(NamedTuple):
    id: str
    actor: str
    status: str


def promote(conn: sa.Connection, t: Tables, ids: Collection[str]) -> list[Swept]:
    return [Swept(*row) for row in conn.execute(_promote(t), values(ids=id_list(ids)))]


def reclaim(conn: sa.Connection, t: Tables, ids: Collection[str], max_crashes: int) -> list[Swept]:
    """Take back the jobs whose leases have run out, in the caller's transaction."""
    rows = conn.execute(_lock_expired(t), values(ids=id_list(ids))).all()
    runs = []
    for row in rows:
        failure = Failure("WorkerCrashed", f"worker {row.locked_by_worker} stopped renewing this job's lease")
        runs.append((Outcome(row.id, row.claim_no, "crashed", failure=failure), row))
    settled = finish.settle_locked(conn, t, runs, max_crashes)
    events.record(conn, t, "reclaimed", {row.id: {"worker_id": row.locked_by_worker} for row in rows})
    return [Swept(row.id, row.actor, change.status) for row, (_, change) in zip(rows, settled, strict=True)]


@cache
def _promote(t: Tables) -> sa.Executable:
    job = t.jobs.c
    due = t.update_unlocked(*timers.due_among_ids(t, timers.DELAY))
    pending = due.values(status=const("pending"), ready_xid=STAMP, timer_xid=sa.null())
    return pending.returning(job.id.cast(sa.Text), job.actor, job.status)


@cache
def _lock_expired(t: Tables) -> Select:
    return finish.lock_running(t, *timers.due_among_ids(t, timers.LEASE))
