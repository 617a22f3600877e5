"""Inserting jobs."""

import json
from collections.abc import Iterator, Sequence
from functools import cache

import sqlalchemy as sa
from sqlalchemy import func
from sqlalchemy.dialects.postgresql import JSONB, UUID, Insert

from taskq_sa._codec.storable import without_exponents
from taskq_sa._core.sql import NOW, STAMP, TIMESTAMP, Expression, const, interval, json_rows, values
from taskq_sa._core.tables import Tables
from taskq_sa._policy.options import Options, merged, overrides_to_json

_COLUMNS = (
    "queue",
    "priority",
    "max_attempts",
    "metadata",
    "on_failure",
    "schedule_to_close",
    "lock_limit",
    "unique_for",
)
_STATEMENT_BYTES = 1 << 20


def shared_fields(actor: str, declared: Options | None, given: Options) -> str:
    """The part of a row that jobs with the same actor and options share, as the tail of a JSON object.

    `declared` holds the actor's options. Without them, what `given` leaves out is filled in by a worker.
    """
    options = merged(declared or {}, given)
    fields = {name: value for name, value in options.items() if name in _COLUMNS}
    if "run_at" in options:
        fields["run_at"] = options["run_at"].isoformat()
    elif "delay" in options:
        fields["delay"] = options["delay"]
    if "unique_key" in options:
        fields["unique_until"] = "expiry" if "unique_for" in options else options.get("unique_until", "finished")
    if declared is not None and "queue" not in given:
        fields["declared_queue"] = fields.pop("queue")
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
    conn.execute(statement(t), values(new=document))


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
def statement(t: Tables) -> Insert:
    copied = {
        "id": UUID,
        "actor": sa.Text,
        "payload": JSONB,
        "priority": sa.SmallInteger,
        "max_attempts": sa.Integer,
        "resolved": sa.Boolean,
        "options": JSONB,
        "lock_limit": sa.Integer,
        **dict.fromkeys(("on_failure", "unique_key", "unique_until", "lock_key", "rate_key"), sa.Text),
    }
    durations = dict.fromkeys(("delay", "schedule_to_close", "unique_for"), sa.Double)
    others = {"queue": sa.Text, "declared_queue": sa.Text, "metadata": JSONB, "run_at": TIMESTAMP}
    new = json_rows("new", **copied, **durations, **others).c
    # An operator may have moved the actor. Its jobs then follow, unless they were given a queue of their own.
    config = t.actor_config.c
    moved_to = config.overrides.op("->>", return_type=sa.Text)(const("queue"))
    moves = sa.select(func.jsonb_object_agg(config.actor, moved_to)).where(moved_to.is_not(None)).scalar_subquery()
    columns = {
        **{name: new[name] for name in copied},
        "metadata": func.coalesce(new.metadata, const("{}")),
        "queue": func.coalesce(new.queue, moves.op("->>")(new.actor), new.declared_queue),
        "unique_expires_at": NOW + interval(new.unique_for),
        "deadline_at": NOW + interval(new.schedule_to_close),
        **waiting_until(func.coalesce(new.run_at, NOW + interval(new.delay), NOW)),
    }
    return Insert(t.jobs).from_select(list(columns), sa.select(*columns.values()))
