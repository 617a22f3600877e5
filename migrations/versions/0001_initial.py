"""The queue's tables."""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.dialects.postgresql import ARRAY, JSONB, UUID

revision = "0001"
down_revision = None
# The oldest code, by the newest revision that it ships, that can still run on this schema.
oldest_code = "0001"
# False for a revision that cannot run in a transaction. Such a one must take no lock that stops a worker, and be safe
# to run again: a concurrent build drops its index first, since one that was interrupted leaves it invalid.
transactional = True

TIMESTAMP = sa.DateTime(timezone=True)
NAME = sa.Text(collation="C")
NOW = "statement_timestamp()"
# For producers that write SQL: 48 bits of milliseconds, 12 of their fraction, and the tail of a random UUID.
UUID_V7 = (
    "(overlay(lpad(to_hex((extract(epoch FROM clock_timestamp()) * 4096000)::bigint), 15, '0')"
    " PLACING '7' FROM 13 FOR 0) || right(gen_random_uuid()::text, 17))::uuid"
)
STATUSES = "{scheduled,pending,blocked,running,succeeded,failed,cancelled,crashed,abandoned}"
UNFINISHED = "{running,pending,scheduled,blocked}"
HOLDS_UNIQUE_KEY = (
    "unique_key IS NOT NULL AND (unique_until = 'expiry' OR unique_until = 'finished' AND finished_at IS NULL"
    " OR unique_until = 'started' AND finished_at IS NULL AND claim_no = 0)"
)
IS_IN_LOCK_LINE = (
    "lock_key IS NOT NULL AND (status = 'pending' OR status = 'blocked' AND starts_with(blocked_on, 'lock:'))"
)
SCHEDULE_DUE_AT = (
    "CASE WHEN enabled OR run_asked_at IS NOT NULL"
    " THEN greatest(held_until, least(run_asked_at, CASE WHEN enabled THEN next_fire_at END)) END"
)

# A violation prints the constraint's name, so each says what to do.
JOB_CHECKS = {
    "set_ready_xid_to_default_when_pending_else_to_null": "(status = 'pending') = (ready_xid IS NOT NULL)",
    "set_lock_expires_at_when_running": "status <> 'running' OR lock_expires_at IS NOT NULL",
    "set_finished_at_when_a_job_ends": f"finished_at IS NOT NULL OR status = ANY ('{UNFINISHED}'::text[])",
    "only_a_worker_may_block_a_job": "status <> 'blocked' OR blocked_on IS NOT NULL",
    "set_resolved_to_false_to_get_the_actors_options": "NOT resolved OR num_nulls(queue, priority, max_attempts) = 0",
}
# A table's checks are parsed anew by every statement, which made claims a tenth slower. A domain's are not, and run
# only for the columns that are written. Each has its base type, its check, and its columns of `jobs`.
DOMAINS = {
    "taskq_status": ('text COLLATE "C"', "status_must_be_a_known_one", f"VALUE = ANY ('{STATUSES}'::text[])", "status"),
    "taskq_priority": ("smallint", "priority_must_be_from_minus_5_to_5", "VALUE BETWEEN -5 AND 5", "priority"),
    "taskq_attempts": ("integer", "max_attempts_must_be_at_least_1", "VALUE > 0", "max_attempts"),
    "taskq_name": (
        'text COLLATE "C"',
        "names_must_be_1_to_255_characters",
        "length(VALUE) BETWEEN 1 AND 255",
        "actor queue",
    ),
    "taskq_object": (
        "jsonb",
        "payload_and_metadata_must_be_objects",
        "jsonb_typeof(VALUE) = 'object'",
        "payload metadata",
    ),
    "taskq_time": (
        "timestamptz",
        "scheduled_at_must_be_finite",
        "VALUE BETWEEN '0002-01-01Z' AND '9998-01-01Z'",
        "scheduled_at",
    ),
}
SCHEDULE_CHECKS = {
    "next_fire_at_must_be_finite": "next_fire_at BETWEEN '1970-01-01Z' AND '9000-01-01Z'",
    "payload_and_options_must_be_objects": "jsonb_typeof(payload) = 'object' AND jsonb_typeof(options) = 'object'",
}

# Truncation would lock claims out, and a vacuum that skips the indexes would leave what matters most.
VACUUM = "autovacuum_vacuum_scale_factor = 0.02, vacuum_index_cleanup = on, vacuum_truncate = off"
# These rows are rewritten all the time, and room on the page spares their indexes.
REWRITTEN = "fillfactor = 50, vacuum_truncate = off"
STORAGE = {"jobs": VACUUM, **dict.fromkeys(("workers", "rate_buckets", "cron_schedules"), REWRITTEN)}


def column(name: str, kind: Any, default: str | None = None, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=sa.text(default) if default else None, **options)


def execute(op: Operations, schema: str, statement: str) -> None:
    """`{schema}` stands for the schema's name."""
    quoted = {"owner": '"' + schema.replace('"', '""') + '"'}
    op.execute(sa.DDL(statement.replace("{schema}", "%(owner)s"), quoted))  # type: ignore[no-untyped-call]


def upgrade(op: Operations, schema: str) -> None:
    # What counts and listings read comes first, as a row is unpacked from its start. Wide columns precede narrow ones,
    # which saves padding.
    op.create_table(
        "jobs",
        column("id", UUID, UUID_V7, primary_key=True),
        column("status", NAME, "'pending'"),
        column("actor", NAME),
        sa.Column("queue", NAME),
        column("created_at", TIMESTAMP, NOW),
        column("scheduled_at", TIMESTAMP, NOW),
        sa.Column("started_at", TIMESTAMP),
        sa.Column("finished_at", TIMESTAMP),
        sa.Column("lock_expires_at", TIMESTAMP),
        sa.Column("deadline_at", TIMESTAMP),
        sa.Column("unique_expires_at", TIMESTAMP),
        sa.Column("ready_xid", sa.BigInteger, server_default=sa.text("pg_current_xact_id()::text::bigint")),
        sa.Column("taken_xid", sa.BigInteger),
        sa.Column("timer_xid", sa.BigInteger),
        sa.Column("locked_by_worker", UUID),
        *(column(name, sa.Integer, "0") for name in ("claim_no", "attempt", "failures", "crashes", "deferrals")),
        sa.Column("max_attempts", sa.Integer),
        sa.Column("lock_limit", sa.Integer),
        sa.Column("priority", sa.SmallInteger),
        column("cancel_phase", sa.SmallInteger, "0"),
        column("resolved", sa.Boolean, "false"),
        column("counted", sa.Boolean, "false"),
        column("payload", JSONB, "'{}'"),
        column("metadata", JSONB, "'{}'"),
        sa.Column("options", JSONB),
        sa.Column("result", JSONB),
        sa.Column("progress", JSONB),
        sa.Column("error_class", sa.Text),
        sa.Column("error_message", sa.Text),
        *(sa.Column(name, NAME) for name in ("unique_key", "unique_until", "lock_key", "rate_key", "blocked_on")),
        sa.Column("on_failure", NAME),
        sa.Column("parting_outcome", JSONB),
        *(sa.CheckConstraint(condition, name=name) for name, condition in JOB_CHECKS.items()),
        schema=schema,
    )
    retyped = []
    for domain, (base, check, condition, columns) in DOMAINS.items():
        execute(op, schema, f"CREATE DOMAIN {{schema}}.{domain} AS {base} CONSTRAINT {check} CHECK ({condition})")
        retyped += [f"ALTER {name} TYPE {{schema}}.{domain}" for name in columns.split()]
    execute(op, schema, f"ALTER TABLE {{schema}}.jobs {', '.join(retyped)}")

    def index_jobs(name: str, where: str, *keys: str, unique: bool = False, include: str = "") -> None:
        """What it includes lets a count by queue stay off the table."""
        columns = [sa.text(key) for key in keys]
        options: dict[str, Any] = {"postgresql_where": sa.text(where), "postgresql_include": include.split()}
        op.create_index(name, "jobs", columns, schema=schema, unique=unique, **options)

    index_jobs(
        "jobs_claim",
        "ready_xid IS NOT NULL",
        "(CASE WHEN resolved THEN queue ELSE '' END)",
        "(CASE WHEN resolved THEN 2 * priority + (blocked_on IS NOT NULL)::integer ELSE 12 END)",
        "(int8send(ready_xid) || uuid_send(id))",
        include="queue",
    )
    for status, due, include in (("scheduled", "scheduled_at", "queue"), ("running", "lock_expires_at", "")):
        index_jobs(f"jobs_{status}_by_time", f"status = '{status}'", due, "id", include=include)
        index_jobs(f"jobs_{status}_by_stamp", f"status = '{status}'", "timer_xid", "id", due)
    index_jobs("jobs_by_deadline", "deadline_at IS NOT NULL AND finished_at IS NULL", "deadline_at", "id")
    index_jobs("jobs_finished", "finished_at IS NOT NULL", "status", "finished_at")

    # A job without limits has an entry in none of these.
    index_jobs("jobs_unique", HOLDS_UNIQUE_KEY, "actor", "unique_key", unique=True)
    index_jobs("jobs_lock_line", IS_IN_LOCK_LINE, "lock_key", "scheduled_at", "id")
    line = "blocked_on", "(-priority)", "scheduled_at", "id"
    index_jobs("jobs_gate_line", "blocked_on IS NOT NULL", *line, include="queue status")
    index_jobs("jobs_lock_holders", "lock_key IS NOT NULL AND locked_by_worker IS NOT NULL", "lock_key")
    for capped in ("actor", "queue"):
        index_jobs(f"jobs_{capped}_holders", "counted AND locked_by_worker IS NOT NULL", capped)

    op.create_table(
        "jobs_archive",
        column("id", UUID, primary_key=True),
        *(column(name, TIMESTAMP) for name in ("created_at", "scheduled_at", "archived_at")),
        *(sa.Column(name, TIMESTAMP) for name in ("started_at", "finished_at", "lock_expires_at", "deadline_at")),
        sa.Column("locked_by_worker", UUID),
        *(column(name, sa.Integer) for name in ("attempt", "failures", "crashes", "deferrals")),
        sa.Column("max_attempts", sa.Integer),
        sa.Column("priority", sa.SmallInteger),
        column("cancel_phase", sa.SmallInteger),
        column("status", NAME),
        column("actor", NAME),
        *(sa.Column(name, NAME) for name in ("queue", "unique_key", "lock_key", "blocked_on")),
        column("payload", JSONB),
        column("metadata", JSONB),
        sa.Column("result", JSONB),
        sa.Column("progress", JSONB),
        sa.Column("error_class", sa.Text),
        sa.Column("error_message", sa.Text),
        schema=schema,
    )
    op.create_index("jobs_archive_by_age", "jobs_archive", ["status", "archived_at"], schema=schema)
    op.create_table(
        "job_attempts",
        column("job_id", UUID, primary_key=True),
        column("claim_no", sa.Integer, primary_key=True),
        column("attempt", sa.Integer),
        column("outcome", sa.Text),
        column("started_at", TIMESTAMP),
        column("finished_at", TIMESTAMP),
        sa.Column("worker_id", UUID),
        sa.Column("error_class", sa.Text),
        sa.Column("error_message", sa.Text),
        sa.Column("traceback", sa.Text),
        schema=schema,
    )
    op.create_table(
        "job_events",
        sa.Column("id", sa.BigInteger, sa.Identity(always=True), primary_key=True),
        sa.Column("job_id", UUID),
        column("occurred_at", TIMESTAMP, NOW),
        column("kind", sa.Text),
        column("detail", JSONB, "'{}'"),
        schema=schema,
    )
    op.create_index("job_events_by_job", "job_events", ["job_id"], schema=schema)
    op.create_table(
        "job_steps",
        column("job_id", UUID, primary_key=True),
        column("name", NAME, primary_key=True),
        column("attempt", sa.Integer),
        column("recorded_at", TIMESTAMP, NOW),
        column("value", JSONB),
        schema=schema,
    )
    op.create_table(
        "workers",
        column("id", UUID, primary_key=True),
        column("hostname", sa.Text),
        column("pid", sa.Integer),
        column("queues", ARRAY(sa.Text)),
        column("actors", JSONB),
        column("labels", ARRAY(sa.Text)),
        column("schedules", ARRAY(sa.Text), "'{}'"),
        column("concurrency", sa.Integer),
        sa.Column("supervisor_grace", sa.Double),
        column("locked_jobs", ARRAY(UUID)),
        column("stalls", JSONB),
        column("listening", sa.Text, "'off'"),
        sa.Column("stopped_at", TIMESTAMP),
        sa.Column("drain_asked_at", TIMESTAMP),
        column("started_at", TIMESTAMP, NOW),
        column("last_seen_at", TIMESTAMP),
        column("expires_at", TIMESTAMP),
        schema=schema,
    )
    op.create_table(
        "actor_config",
        column("actor", NAME, primary_key=True),
        sa.Column("module", sa.Text),
        column("declared", JSONB, "'{}'"),
        column("overrides", JSONB, "'{}'"),
        sa.Column("paused_at", TIMESTAMP),
        schema=schema,
    )
    op.create_table(
        "queue_config",
        column("queue", NAME, primary_key=True),
        sa.Column("max_concurrent", sa.Integer),
        sa.Column("paused_at", TIMESTAMP),
        sa.CheckConstraint("max_concurrent > 0", name="max_concurrent_must_be_at_least_1"),
        schema=schema,
    )
    op.create_table(
        "rate_buckets",
        column("gate", NAME, primary_key=True),
        *(column(name, sa.Double, "0") for name in ("tokens", "at", "full_at", "held_until")),
        schema=schema,
    )
    op.create_table(
        "cron_schedules",
        column("id", UUID, UUID_V7),
        column("name", NAME, primary_key=True),
        column("expression", sa.Text),
        column("timezone", sa.Text, "'UTC'"),
        sa.Column("catch_up", sa.Double),
        column("latest_only", sa.Boolean, "false"),
        column("skip_if_unfinished", sa.Boolean, "false"),
        sa.Column("actor", NAME),
        sa.Column("payload", JSONB),
        sa.Column("options", JSONB),
        sa.Column("declared", sa.Text),
        column("enabled", sa.Boolean, "true"),
        sa.Column("disabled_by", sa.Text),
        column("next_fire_at", TIMESTAMP),
        *(sa.Column(name, TIMESTAMP) for name in ("held_until", "run_asked_at", "last_fire_at")),
        sa.Column("due_at", TIMESTAMP, sa.Computed(SCHEDULE_DUE_AT, persisted=True)),
        sa.Column("last_fire_error", sa.Text),
        column("consecutive_failures", sa.Integer, "0"),
        column("skipped_slots", sa.BigInteger, "0"),
        column("recent_jobs", ARRAY(UUID), "'{}'"),
        *(sa.CheckConstraint(condition, name=name) for name, condition in SCHEDULE_CHECKS.items()),
        schema=schema,
    )
    op.create_index("cron_schedules_by_due_time", "cron_schedules", ["due_at"], schema=schema)
    op.create_table(
        "maintenance_leader",
        column("singleton", sa.Boolean, "true", primary_key=True),
        column("worker_id", UUID),
        column("elected_at", TIMESTAMP),
        column("expires_at", TIMESTAMP),
        sa.CheckConstraint("singleton", name="maintenance_leader_has_one_row"),
        schema=schema,
    )
    op.create_table(
        "epoch",
        column("singleton", sa.Boolean, "true", primary_key=True),
        column("token", UUID, "gen_random_uuid()"),
        column("began_at", TIMESTAMP, NOW),
        sa.CheckConstraint("singleton", name="epoch_has_one_row"),
        schema=schema,
        prefixes=["UNLOGGED"],
    )
    for table, storage in STORAGE.items():
        execute(op, schema, f"ALTER TABLE {{schema}}.{table} SET ({storage})")


def downgrade(op: Operations, schema: str) -> None:
    for table in (
        "cron_schedules",
        "jobs_archive",
        "rate_buckets",
        "queue_config",
        "actor_config",
        "epoch",
        "maintenance_leader",
        "workers",
        "job_steps",
        "job_events",
        "job_attempts",
        "jobs",
    ):
        op.drop_table(table, schema=schema)
    for domain in DOMAINS:
        execute(op, schema, f"DROP DOMAIN {{schema}}.{domain}")
