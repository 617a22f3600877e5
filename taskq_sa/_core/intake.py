"""Filling in the options that a by-name or SQL producer left out, before the job can be claimed."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from taskq_sa._core.claim import Scan, run_scan
from taskq_sa._core.enqueue import waiting_until
from taskq_sa._core.sql import Expression, const, interval, json_param, values
from taskq_sa._core.tables import Tables
from taskq_sa._policy.claim_cursor import Head, Range
from taskq_sa._policy.options import Options

_DEFAULTED = {"queue": sa.Text, "priority": sa.SmallInteger, "max_attempts": sa.Integer, "on_failure": sa.Text}


def defaults_document(actors: Mapping[str, Options]) -> str:
    names = (*_DEFAULTED, "delay", "schedule_to_close")
    return json.dumps({actor: {name: options.get(name) for name in names} for actor, options in actors.items()})


def resolve(
    conn: sa.Connection, t: Tables, actors: list[str], defaults: str, ranges: Sequence[Range], limit: int
) -> tuple[list[str], list[Head]]:
    """Resolve up to `limit` jobs of these actors. Returns the queue of each, and the heads of the ranges."""
    rows, heads = run_scan(conn, _resolve(t), actors, ranges, limit, values(defaults=defaults))
    return [row.queue for row in rows], heads


@cache
def _resolve(t: Tables) -> sa.Executable:
    job, scan = t.jobs.c, Scan(t, intake=True)
    defaults = sa.select(json_param("defaults")).scalar_subquery()

    def declared(name: str, kind: Any) -> Expression:
        return func.jsonb_extract_path_text(defaults, job.actor, const(name)).cast(kind)

    no_time_given = (job.scheduled_at == job.created_at) & job.options.op("->")(const("delay")).is_(None)
    delayed = sa.case((no_time_given, job.created_at + interval(declared("delay", sa.Double))))
    filled = sa.update(t.jobs).where(scan.picked)
    filled = filled.values(
        resolved=sa.true(),
        deadline_at=func.coalesce(job.deadline_at, job.created_at + interval(declared("schedule_to_close", sa.Double))),
        **{name: func.coalesce(job[name], declared(name, kind)) for name, kind in _DEFAULTED.items()},
        **waiting_until(func.coalesce(delayed, job.scheduled_at)),
    )
    return scan.statement(filled.returning(job.id.cast(sa.Text).label("id"), job.queue).cte("filled"))
