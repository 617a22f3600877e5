"""Bringing a schema up to date, safely beside other processes that do the same."""

from contextlib import ExitStack
from types import ModuleType

import sqlalchemy as sa

from taskq_sa._core import migrate, session
from taskq_sa._core.tables import Tables
from taskq_sa._db import faults
from taskq_sa.client.database import Database
from taskq_sa.errors import SchemaError

_LONGEST_REVISION = 6 * 3600.0  # An index build on a large table takes what it takes.


def upgrade(db: Database) -> list[str]:
    """The revisions that this call applied."""
    t, applied = db.tables, []
    try:
        while revision := db.run(lambda conn: migrate.next_revision(conn, t), needs_schema=False):
            if db.run(lambda conn: _try_to_apply(conn, t, revision), timeout=_LONGEST_REVISION, needs_schema=False):
                applied.append(revision.revision)
            else:
                db.sleep(0.1)
    except sa.exc.DBAPIError as error:
        raise SchemaError(f"cannot migrate schema {t.schema!r}: {faults.describe(error)}") from error
    return applied


def _try_to_apply(conn: sa.Connection, t: Tables, revision: ModuleType) -> bool:
    with ExitStack() as stack:
        if revision.transactional:
            stack.enter_context(session.transaction(conn))
        if not migrate.try_lock(conn, t, for_session=not revision.transactional):
            return False
        if not revision.transactional:
            stack.callback(lambda: None if conn.invalidated else migrate.unlock_session(conn, t))
        if migrate.next_revision(conn, t) is not revision:  # Another process got there first.
            return False
        migrate.apply(conn, t, revision)
    return True
