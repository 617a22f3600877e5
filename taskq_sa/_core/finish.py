"""Writing how runs ended. Each write is fenced by the claim, so that a former owner changes nothing."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy import func
from sqlalchemy.dialects.postgresql import JSONB, insert

from taskq_sa._core.enqueue import waiting_until
from taskq_sa._core.sql import (
    NOW,
    Expression,
    Row,
    Select,
    among_ids,
    by_id,
    const,
    hidden,
    id_list,
    interval,
    json_rows,
    param,
    unlocked,
    values,
)
from taskq_sa._core.tables import Tables
from taskq_sa._policy.outcomes import Change, Outcome, Tally, decide
from taskq_sa.models import TERMINAL

_RELEASED = {"locked_by_worker": sa.null(), "lock_expires_at": sa.null()}


def succeed(conn: sa.Connection, t: Tables, worker_id: UUID, outcomes: Sequence[Outcome]) -> int:
    """The fast path, for jobs that succeeded on their first claim: one statement that writes only their rows."""
    results = ",".join([f'"{outcome.job_id}":{outcome.result}' for outcome in outcomes if outcome.result])
    given = values(ids=id_list([outcome.job_id for outcome in outcomes]), results=f"{{{results}}}", worker=worker_id)
    return conn.execute(_succeed(t), given).rowcount


def settle(
    conn: sa.Connection, t: Tables, worker_id: UUID, outcomes: Sequence[Outcome], max_crashes: int
) -> list[tuple[Outcome, Change]]:
    """Write outcomes of any kind, in the caller's transaction. Passes over locked rows and those not owned."""
    by_claim = {(outcome.job_id, outcome.claim_no): outcome for outcome in outcomes}
    rows = conn.execute(_lock_owned(t), values(ids=id_list([outcome.job_id for outcome in outcomes]), worker=worker_id))
    owned = [(by_claim[row.id, row.claim_no], row) for row in rows if (row.id, row.claim_no) in by_claim]
    return settle_locked(conn, t, owned, max_crashes)


def settle_locked(
    conn: sa.Connection, t: Tables, runs: Sequence[tuple[Outcome, Row]], max_crashes: int
) -> list[tuple[Outcome, Change]]:
    """Each row comes from `lock_running` in this transaction."""
    settled, changes, attempts = [], {}, []
    for outcome, row in runs:
        tally = Tally(row.attempt, row.failures, row.crashes, row.deferrals)
        change = decide(outcome, tally, max_attempts=row.max_attempts or 1, max_crashes=max_crashes)
        settled.append((outcome, change))
        error_class, message, traceback = outcome.failure or (None, None, None)
        error = {"error_class": error_class, "error_message": message}
        changes[row.id] = {
            **change.tally._asdict(),
            **error,
            "status": change.status,
            "delay": None if change.status in TERMINAL else change.delay,
            "result": outcome.result,
        }
        if change.recorded_as:
            attempts.append({**error, "id": row.id, "outcome": change.recorded_as, "traceback": traceback})
    if attempts:
        conn.execute(_record_attempts(t), values(attempts=json.dumps(attempts)))
    if changes:
        conn.execute(_apply(t), values(ids=id_list(changes), changes=json.dumps(changes)))
    return settled


def still_owned(conn: sa.Connection, t: Tables, worker_id: UUID, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """After a write: the outcomes whose rows were locked, and must be written later."""
    rows = conn.execute(_owned(t), values(ids=id_list([outcome.job_id for outcome in outcomes]), worker=worker_id))
    owned = {(row.id, row.claim_no) for row in rows}
    return [outcome for outcome in outcomes if (outcome.job_id, outcome.claim_no) in owned]


def owned_by_worker(t: Tables) -> tuple[Expression, ...]:
    """Running jobs among the parameter `ids` that the parameter `worker` holds."""
    job = t.jobs.c
    mine = job.locked_by_worker == param("worker", sa.Uuid)
    return among_ids(job.id), job.status == hidden("running"), mine


def lock_running(t: Tables, *conditions: Expression) -> Select:
    job = t.jobs.c
    columns = (job[name] for name in ("claim_no", "actor", "max_attempts", "locked_by_worker", *Tally._fields))
    return unlocked(sa.select(job.id.cast(sa.Text).label("id"), *columns).where(*conditions))


@cache
def _succeed(t: Tables) -> sa.Update:
    result = by_id("results", t.jobs.c.id)
    done = t.update_unlocked(*owned_by_worker(t), t.jobs.c.claim_no == const(1))
    return done.values(status=const("succeeded"), finished_at=NOW, result=result, timer_xid=sa.null(), **_RELEASED)


@cache
def _owned(t: Tables) -> Select:
    return sa.select(t.jobs.c.id.cast(sa.Text).label("id"), t.jobs.c.claim_no).where(*owned_by_worker(t))


@cache
def _lock_owned(t: Tables) -> Select:
    return lock_running(t, *owned_by_worker(t))


@cache
def _apply(t: Tables) -> sa.Update:
    job = t.jobs.c

    def field(name: str, kind: Any = sa.Text) -> Expression:
        return by_id("changes", job.id).op("->>")(const(name)).cast(kind)

    # A finished job has no delay, which makes both of its stamps null.
    again = waiting_until(NOW + interval(field("delay", sa.Double)))
    succeeded = field("status") == const("succeeded")
    errors = {
        name: sa.case((~succeeded, func.coalesce(field(name), job[name]))) for name in ("error_class", "error_message")
    }
    return (
        sa.update(t.jobs)
        .where(among_ids(job.id))
        .values(
            status=sa.case((field("delay").is_(None), field("status")), else_=again["status"]),
            ready_xid=again["ready_xid"],
            timer_xid=again["timer_xid"],
            scheduled_at=func.coalesce(again["scheduled_at"], job.scheduled_at),
            finished_at=sa.case((field("delay").is_(None), NOW)),
            result=field("result", JSONB),
            **{name: field(name, sa.Integer) for name in Tally._fields},
            **errors,
            **_RELEASED,
        )
    )


@cache
def _record_attempts(t: Tables) -> sa.Insert:
    job = t.jobs.c
    texts = ("outcome", "error_class", "error_message", "traceback")
    given = json_rows("attempts", id=sa.Uuid, **dict.fromkeys(texts, sa.Text))
    # LIMIT keeps this a lookup for each id, whatever the planner thinks of the table's size.
    run = sa.select(job.claim_no, job.attempt, job.started_at, job.locked_by_worker).where(job.id == given.c.id)
    found = run.limit(const(1)).lateral("run")
    columns = {
        "job_id": given.c.id,
        "claim_no": found.c.claim_no,
        "attempt": found.c.attempt,
        "started_at": func.coalesce(found.c.started_at, NOW),
        "finished_at": NOW,
        "worker_id": found.c.locked_by_worker,
        **{name: given.c[name] for name in texts},
    }
    rows = sa.select(*columns.values()).join_from(given, found, sa.true())
    return insert(t.attempts).from_select(list(columns), rows).on_conflict_do_nothing()
