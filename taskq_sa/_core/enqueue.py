"""Inserting jobs."""

import json
from collections.abc import Iterator, Sequence
from functools import cache

import sqlalchemy as sa
from sqlalchemy import func
from sqlalchemy.dialects.postgresql import JSONB, UUID

from taskq_sa._codec.storable import without_exponents
from taskq_sa._core.sql import NOW, STAMP, TIMESTAMP, Expression, const, interval, json_rows, values
from taskq_sa._core.tables import Tables
from taskq_sa._policy.options import Options, overrides_to_json

_COLUMNS = ("queue", "priority", "max_attempts", "metadata", "on_failure", "schedule_to_close")
_STATEMENT_BYTES = 1 << 20


def shared_fields(actor: str, declared: Options | None, given: Options) -> str:
    """The part of a row that jobs with the same actor and options share, as the tail of a JSON object.

    `declared` holds the actor's options. Without them, what `given` leaves out is filled in by a worker.
    """
    options = {**(declared or {}), **given}
    fields = {name: value for name, value in options.items() if name in _COLUMNS}
    if "run_at" in options:
        fields["run_at"] = options["run_at"].isoformat()
    elif "delay" in options:
        fields["delay"] = options["delay"]
    overrides = overrides_to_json(given)
    if declared is None and "delay" in given:
        overrides["delay"] = given["delay"]  # So that a delay of 0 is not taken for one that was left out.
    if overrides:
        fields["options"] = overrides
    fields |= {"actor": actor, "resolved": declared is not None}
    return without_exponents(json.dumps(fields, ensure_ascii=False))[1:]


def row(job_id: str, payload: str, shared: str) -> str:
    return f'{{"id":"{job_id}","payload":{payload},{shared}'


def documents(rows: Sequence[str]) -> Iterator[str]:
    """The rows as JSON arrays, each small enough for one statement."""
    start = size = 0
    for index, text in enumerate(rows):
        size += len(text)
        if size >= _STATEMENT_BYTES or index == len(rows) - 1:
            yield f"[{','.join(rows[start : index + 1])}]"
            start, size = index + 1, 0


def insert(conn: sa.Connection, t: Tables, document: str) -> None:
    conn.execute(_insert(t), values(new=document))


def waiting_until(due: Expression) -> dict[str, Expression]:
    """The columns of a job that is to start at `due`: pending at once, or scheduled for the promotion sweep."""
    later = due > NOW
    return {
        "scheduled_at": due,
        "status": sa.case((later, const("scheduled")), else_=const("pending")),
        "ready_xid": sa.case((~later, STAMP)),
        "timer_xid": sa.case((later, STAMP)),
    }


@cache
def _insert(t: Tables) -> sa.Insert:
    copied = {
        "id": UUID,
        "actor": sa.Text,
        "payload": JSONB,
        "queue": sa.Text,
        "priority": sa.SmallInteger,
        "max_attempts": sa.Integer,
        "resolved": sa.Boolean,
        "options": JSONB,
        "on_failure": sa.Text,
    }
    new = json_rows("new", **copied, metadata=JSONB, delay=sa.Double, run_at=TIMESTAMP, schedule_to_close=sa.Double).c
    columns = {
        **{name: new[name] for name in copied},
        "metadata": func.coalesce(new.metadata, const("{}")),
        "deadline_at": NOW + interval(new.schedule_to_close),
        **waiting_until(func.coalesce(new.run_at, NOW + interval(new.delay), NOW)),
    }
    return sa.insert(t.jobs).from_select(list(columns), sa.select(*columns.values()))
