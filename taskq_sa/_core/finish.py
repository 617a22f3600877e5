"""Writing how runs ended. Each write is fenced by the claim, so that a former owner changes nothing."""

from collections.abc import Callable, Sequence
from functools import cache
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy import func

from taskq_sa._core import transitions
from taskq_sa._core.compiled import Compiled
from taskq_sa._core.sql import (
    NOW,
    Expression,
    Select,
    among_ids,
    by_id,
    const,
    hidden,
    id_list,
    param,
    unlocked,
    values,
)
from taskq_sa._core.tables import Tables
from taskq_sa._policy.outcomes import Change, Outcome, decide

_IDLE_TIMEOUT = "idle_in_transaction_session_timeout"


def succeed(conn: sa.Connection, t: Tables, worker_id: UUID, outcomes: Sequence[Outcome]) -> int:
    """The fast path, for jobs that succeeded on their first claim: one statement that writes only their rows."""
    results = ",".join([f'"{outcome.job_id}":{outcome.result}' for outcome in outcomes if outcome.result])
    return _succeed(t).execute(conn, _fence(worker_id, outcomes) | values(results=f"{{{results}}}")).rowcount


def settle(
    conn: sa.Connection,
    t: Tables,
    worker_id: UUID,
    outcomes: Sequence[Outcome],
    max_crashes: int,
    *,
    completing: bool = False,
    first: Callable[[list[Outcome]], None] = lambda _: None,
) -> dict[Outcome, Change]:
    """Write outcomes of any kind, in the caller's transaction. Passes over locked rows, unless `completing`.

    `first` is called with those whose rows it has locked, before it changes them.
    """
    by_claim = {(outcome.job_id, outcome.claim_no): outcome for outcome in outcomes}
    settled, changes = {}, []
    for row in conn.execute(_lock_owned(t, completing), _fence(worker_id, outcomes)):
        if outcome := by_claim.get((row.id, row.claim_no)):
            change = settled[outcome] = decide(outcome, transitions.standing(row), max_crashes)
            changes.append((row, change))
    first(list(settled))
    transitions.apply(conn, t, changes)
    return settled


def still_owned(conn: sa.Connection, t: Tables, worker_id: UUID, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """After a write: the outcomes whose rows were locked, and must be written later."""
    owned = {(row.id, row.claim_no) for row in conn.execute(_owned(t), _fence(worker_id, outcomes))}
    return [outcome for outcome in outcomes if (outcome.job_id, outcome.claim_no) in owned]


def isolation_level(conn: sa.Connection) -> str:
    return str(conn.scalar(sa.select(func.current_setting(const("transaction_isolation")))))


def complete(conn: sa.Connection, t: Tables, worker_id: UUID, outcome: Outcome, idle_limit: float) -> bool:
    """Succeed in a caller's READ COMMITTED transaction, which holds the job's row from here on. False if not owned."""
    # Nothing can take the job back while its row is locked, so a process that stalls must lose the transaction.
    in_force = func.extract("epoch", func.current_setting(const(_IDLE_TIMEOUT)).cast(sa.Interval)) * 1000
    limit = func.least(func.nullif(in_force, 0), round(idle_limit * 1000)).cast(sa.Integer).cast(sa.Text)
    conn.execute(sa.select(func.set_config(const(_IDLE_TIMEOUT), limit, sa.true())))
    return bool(settle(conn, t, worker_id, [outcome], max_crashes=0, completing=True))


def owned_by_worker(t: Tables) -> tuple[Expression, ...]:
    """The jobs among the parameter `ids` whose leases the parameter `worker` holds."""
    job = t.jobs.c
    leased = (job.status == hidden("running")) | (job.status == hidden("abandoned"))
    return among_ids(job.id), job.locked_by_worker == param("worker", sa.Uuid), leased


def _fence(worker_id: UUID, outcomes: Sequence[Outcome]) -> dict[str, object]:
    return values(ids=id_list([outcome.job_id for outcome in outcomes]), worker=worker_id)


@cache
def _succeed(t: Tables) -> Compiled:
    job = t.jobs.c
    done = t.update_unlocked(*owned_by_worker(t), job.status == hidden("running"), job.claim_no == const(1))
    cleared = dict.fromkeys(("timer_xid", "locked_by_worker", "lock_expires_at"), sa.null())
    return Compiled(done.values(status=const("succeeded"), finished_at=NOW, result=by_id("results", job.id), **cleared))


@cache
def _owned(t: Tables) -> Select:
    return sa.select(t.jobs.c.id.cast(sa.Text).label("id"), t.jobs.c.claim_no).where(*owned_by_worker(t))


@cache
def _lock_owned(t: Tables, completing: bool) -> Select:
    rows = transitions.state(t, *owned_by_worker(t))
    if completing:
        return rows.where(t.jobs.c.status == hidden("running")).with_for_update(key_share=True)
    return unlocked(rows)
