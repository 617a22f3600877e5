"""Applies the revisions in `migrations/`, one at a time, without touching Alembic's global state."""

import hashlib
from functools import cache
from pathlib import Path
from types import ModuleType

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import func

from taskq_sa._core import version
from taskq_sa._core.tables import Tables


@cache
def revisions() -> list[ModuleType]:
    """Oldest first."""
    package = Path(__file__).parents[1]
    shipped = package / "_migrations"  # In a wheel. An editable install has the checkout's folder instead.
    scripts = ScriptDirectory(shipped if shipped.is_dir() else package.parent / "migrations")
    return [script.module for script in scripts.walk_revisions()][::-1]


def next_revision(conn: sa.Connection, t: Tables) -> ModuleType | None:
    found = version.installed(conn, t)
    version.require_supported(t, found)
    return next((module for module in revisions() if module.revision > (found.revision or "")), None)


def try_lock(conn: sa.Connection, t: Tables, *, for_session: bool = False) -> bool:
    """Never waits: a waiting statement holds a snapshot, which would deadlock with a concurrent index build."""
    lock = func.pg_try_advisory_lock if for_session else func.pg_try_advisory_xact_lock
    return bool(conn.scalar(sa.select(lock(_lock_id(t)))))


def unlock_session(conn: sa.Connection, t: Tables) -> None:
    conn.execute(sa.select(func.pg_advisory_unlock(_lock_id(t))))


def apply(conn: sa.Connection, t: Tables, revision: ModuleType) -> None:
    """The caller holds the lock, and a transaction if the revision is transactional."""
    op = Operations(MigrationContext.configure(conn))
    if revision.down_revision is None:
        # Even with IF NOT EXISTS, CREATE SCHEMA needs a privilege that the schema's owner may lack.
        if not version.installed(conn, t).has_schema:
            op.execute(sa.schema.CreateSchema(t.schema))
        op.execute(sa.schema.CreateTable(t.version, if_not_exists=True))
    revision.upgrade(op, t.schema)
    record = sa.insert(t.version) if revision.down_revision is None else sa.update(t.version)
    op.execute(record.values(revision=revision.revision, oldest_code=revision.oldest_code))


def _lock_id(t: Tables) -> sa.ColumnElement[int]:
    digest = hashlib.sha256(f"taskq_sa migrate {t.schema}".encode()).digest()
    return sa.literal(int.from_bytes(digest[:8], "big", signed=True), sa.BigInteger)
