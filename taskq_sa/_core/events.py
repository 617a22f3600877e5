"""The record of what was done to a job from outside its own runs."""

import json
from collections.abc import Mapping
from functools import cache

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from taskq_sa._core.sql import json_rows, values
from taskq_sa._core.tables import Tables


def record(conn: sa.Connection, t: Tables, kind: str, details: Mapping[str, Mapping[str, object]]) -> None:
    """One event for each job id in `details`."""
    if details:
        events = [{"job_id": job_id, "kind": kind, "detail": detail} for job_id, detail in details.items()]
        conn.execute(_record(t), values(events=json.dumps(events, default=str)))


@cache
def _record(t: Tables) -> sa.Insert:
    events = json_rows("events", job_id=sa.Uuid, kind=sa.Text, detail=JSONB)
    return sa.insert(t.events).from_select(events.c.keys(), sa.select(events))
