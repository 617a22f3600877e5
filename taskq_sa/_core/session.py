"""Transaction control and settings on the autocommit connections that we own."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import sqlalchemy as sa
from sqlalchemy import func

from taskq_sa._core.sql import array, param, values

# A plan that was cached on a tiny table would otherwise be a sequential scan of a large one.
PLANNER = {
    **dict.fromkeys(("enable_seqscan", "enable_bitmapscan", "enable_sort", "jit"), "off"),
    **dict.fromkeys(("enable_hashjoin", "enable_mergejoin"), "off"),
    "max_parallel_workers_per_gather": "0",
    "plan_cache_mode": "force_generic_plan",
}

LOCK_TIMEOUT = "55P03"

_given = func.unnest(array("names", sa.Text), array("settings", sa.Text)).table_valued("name", "value").render_derived()
_CONFIGURE = sa.select(func.set_config(_given.c.name, _given.c.value, param("local", sa.Boolean)))
_IS_STANDBY = sa.select(func.pg_is_in_recovery())


def configure(conn: sa.Connection, settings: Mapping[str, str], *, local: bool) -> None:
    conn.execute(_CONFIGURE, values(names=list(settings), settings=list(settings.values()), local=local)).all()


def milliseconds(seconds: float) -> str:
    """As the value of a timeout setting, where 0 would mean none."""
    return str(min(max(1, round(1000 * seconds)), 2**31 - 1))


def is_standby(conn: sa.Connection) -> bool:
    return bool(conn.scalar(_IS_STANDBY))


def row_if_backend_is(pid: int) -> str:
    """As text, for a connection that SQLAlchemy has not set up yet."""
    return f"SELECT WHERE pg_backend_pid() = {pid:d}"


def is_autocommit(conn: sa.Connection) -> bool:
    return bool(getattr(conn.connection.dbapi_connection, "autocommit", False))


@contextmanager
def savepoint(conn: sa.Connection) -> Iterator[None]:
    """In plain SQL, since SQLAlchemy does not know of a `transaction` of ours."""
    conn.exec_driver_sql("SAVEPOINT taskq")
    try:
        yield
    except sa.exc.DBAPIError:
        if not conn.invalidated:
            conn.exec_driver_sql("ROLLBACK TO taskq")
            conn.exec_driver_sql("RELEASE taskq")
        raise
    conn.exec_driver_sql("RELEASE taskq")


def sqlstate(error: BaseException) -> str:
    original = getattr(error, "orig", error)
    return str(getattr(original, "sqlstate", None) or getattr(original, "pgcode", None) or "")


@contextmanager
def transaction(conn: sa.Connection) -> Iterator[None]:
    """One transaction on a connection that is in autocommit mode."""
    try:
        conn.exec_driver_sql("BEGIN ISOLATION LEVEL READ COMMITTED")
        yield
    except BaseException:
        if not conn.invalidated:
            with suppress(sa.exc.SQLAlchemyError, OSError):  # The first error is the one to report.
                conn.exec_driver_sql("ROLLBACK")
        raise
    conn.exec_driver_sql("COMMIT")
