"""Noticing a pooler such as PgBouncer, behind which a prepared statement may turn out to be another client's."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.util import await_only

from taskq_sa._core import session

_KEY = "taskq_sa.pooled"


def watch_for(engine: sa.Engine) -> sa.Engine:
    """Only for an engine whose pool is ours."""
    if _on_connect not in engine.pool.dispatch.connect:
        sa.event.listen(engine.pool, "connect", _on_connect, insert=True)  # Before anything is prepared.
    return engine


def is_pooled(conn: sa.Connection) -> bool:
    return bool(conn.info.get(_KEY))


def _on_connect(adapted: Any, record: Any) -> None:
    # A pooler makes up the process id that it announces.
    driver = getattr(adapted, "driver_connection", adapted)
    if hasattr(driver, "get_server_pid"):
        status = await_only(driver.execute(session.row_if_backend_is(driver.get_server_pid())))
        if pooled := status == "SELECT 0":
            # asyncpg and SQLAlchemy take these only as arguments of connect().
            adapted._prepared_statement_cache, adapted._prepared_statement_name_func = None, lambda: ""
            driver._stmt_cache.set_max_size(0)
            driver._stmt_cache_enabled = False
    else:
        cursor = adapted.cursor()
        cursor.execute(session.row_if_backend_is(driver.info.backend_pid))
        pooled = not cursor.fetchall()
        cursor.close()
        adapted.rollback()
        if pooled and hasattr(driver, "prepare_threshold"):
            driver.prepare_threshold = None
    record.info[_KEY] = pooled
