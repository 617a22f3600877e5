"""Cancelling and retrying jobs from outside. Each runs in the caller's transaction, and waits for locked rows."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy import func

from taskq_sa._core import events, session, transitions
from taskq_sa._core.enqueue import waiting_until
from taskq_sa._core.sql import NOW, Expression, Row, among_ids, id_list, unlocked, values
from taskq_sa._core.tables import Tables
from taskq_sa._policy.outcomes import CANCEL_ASKED, Change
from taskq_sa.models import WAITING

BATCH = 1000


class Changed(NamedTuple):
    jobs: int
    last_id: str | None  # Of the last job that was looked at.


def cancel(conn: sa.Connection, t: Tables, conditions: Sequence[Expression]) -> Changed:
    """Cancel a batch of the matching jobs: waiting ones at once, running ones by asking."""
    job = t.jobs.c
    rows = lock_batch(
        conn, t, *conditions, job.status.in_(WAITING) | ((job.status == "running") & (job.cancel_phase == 0))
    )
    waiting = [row for row in rows if row.status != "running"]
    transitions.apply(conn, t, [(row, Change("cancelled", transitions.standing(row).tally)) for row in waiting])
    if running := [row.id for row in rows if row.status == "running"]:
        ask = sa.update(t.jobs).where(among_ids(job.id)).values(cancel_phase=CANCEL_ASKED)
        conn.execute(ask, values(ids=id_list(running)))
    return Changed(_recorded(conn, t, "cancelled", rows), rows[-1].id if rows else None)


def retry(conn: sa.Connection, t: Tables, conditions: Sequence[Expression]) -> Changed:
    """Make a batch of the matching jobs pending now, each with at least one attempt left."""
    job = t.jobs.c
    # An abandoned job keeps its lease for as long as its code runs.
    has_stopped = (job.status == "abandoned") & func.coalesce(job.lock_expires_at <= NOW, True)
    rows = lock_batch(
        conn, t, *conditions, job.status.in_(("scheduled", "failed", "cancelled", "crashed")) | has_stopped
    )
    again = (
        sa.update(t.jobs)
        .where(among_ids(job.id))
        .values(
            **waiting_until(NOW),
            **dict.fromkeys(("finished_at", "locked_by_worker", "lock_expires_at", "parting_outcome"), sa.null()),
            max_attempts=sa.case((job.max_attempts <= job.failures, job.failures + 1), else_=job.max_attempts),
            # One that had used up its crashes still runs alone.
            crashes=func.least(job.crashes, 2),
            deadline_at=sa.case((job.deadline_at > NOW, job.deadline_at)),
            cancel_phase=0,
        )
    )
    retried = [row for row in rows if row.unique_key is None]
    if retried:
        conn.execute(again, values(ids=id_list(row.id for row in retried)))
    # One whose unique key another job holds by now is left as it is. Only the index can say so without a race.
    for row in (row for row in rows if row.unique_key is not None):
        with suppress(sa.exc.IntegrityError), session.savepoint(conn):
            conn.execute(again, values(ids=id_list([row.id])))
            retried.append(row)
    return Changed(_recorded(conn, t, "retried", retried), rows[-1].id if rows else None)


def by_id(t: Tables, job_id: UUID) -> Expression:
    return t.jobs.c.id == job_id


def after(t: Tables, job_id: str) -> Expression:
    return t.jobs.c.id > UUID(job_id)


def up_to_newest(conn: sa.Connection, t: Tables) -> Expression:
    newest = conn.scalar(sa.select(t.jobs.c.id).order_by(t.jobs.c.id.desc()).limit(1))
    return sa.false() if newest is None else t.jobs.c.id <= newest


def lock_batch(conn: sa.Connection, t: Tables, *conditions: Expression) -> Sequence[Row]:
    """The first of the matching jobs. It waits only while it holds none, so it cannot deadlock with an enqueue."""
    job = t.jobs.c
    while ids := list(conn.scalars(sa.select(job.id.cast(sa.Text)).where(*conditions).order_by(job.id).limit(BATCH))):
        rows = transitions.state(t, among_ids(job.id), *conditions)
        if first := conn.execute(rows.with_for_update(key_share=True), values(ids=id_list(ids[:1]))).first():
            locked = (
                {row.id: row for row in conn.execute(unlocked(rows), values(ids=id_list(ids[1:])))} if ids[1:] else {}
            )
            return [first, *(locked[job_id] for job_id in takewhile(locked.__contains__, ids[1:]))]
    return []


def _recorded(conn: sa.Connection, t: Tables, kind: str, rows: Sequence[Row]) -> int:
    events.record(conn, t, kind, {row.id: {"was": row.status} for row in rows})
    return len(rows)
