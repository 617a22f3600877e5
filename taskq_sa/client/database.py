"""Running an operation in a transaction of our own, or in the caller's."""

import asyncio
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

import sqlalchemy as sa

from taskq_sa._core import session, version
from taskq_sa._core.compiled import Compiled
from taskq_sa._core.tables import tables
from taskq_sa._db import direct, engines, faults, poolers
from taskq_sa._db.deadline import Deadline
from taskq_sa.errors import ConfigurationError, SchemaError
from taskq_sa.settings import Settings, database_url

T = TypeVar("T")

# A restart is worth waiting for; a URL that has never worked is more likely wrong.
_PATIENCE, _PATIENCE_AT_FIRST = 10.0, 1.0
_NO_SUCH_TABLE = ("42P01", "3F000")

_connecting: ContextVar[Deadline | None] = ContextVar("taskq_sa.connecting", default=None)


class Database:
    def __init__(self, source: engines.Source | None, settings: Settings, *, asynchronous: bool) -> None:
        self.settings, self.asynchronous = settings, asynchronous
        self.tables = tables(settings.schema)
        source = database_url() if source is None else source
        self.engine = engines.engine_for(source, settings, asynchronous=asynchronous)
        self.url = source if isinstance(source, str | sa.URL) else source.url
        if self.engine.dialect.is_async != asynchronous:
            right = "Client" if asynchronous else "AsyncClient"
            raise ConfigurationError(f"this engine is {'not ' if asynchronous else ''}async; give it to {right}")
        self._borrowed = not isinstance(source, str | sa.URL)
        if not self._borrowed:
            _with_deadlines(self.engine)
        # Connections cannot cross a fork or move to another event loop, so each of those gets its own pool.
        self._pools: dict[tuple[int, asyncio.AbstractEventLoop | None], sa.Engine] = {}
        self._born_in = os.getpid()
        self._engine_is_taken = self._schema_is_checked = self._has_connected = False

    def run(
        self,
        operation: Callable[[sa.Connection], T],
        *,
        atomic: bool = False,
        timeout: float | None = None,
        patience: float | None = None,
        needs_schema: bool = True,
        tried: bool = False,
    ) -> T:
        """On a connection of ours. The operation is repeated after a lost connection, so it must be safe to."""
        engine = self._pool()

        def attempt() -> T:
            with Deadline(timeout or self.settings.database_timeout) as deadline, _connect(engine, deadline) as conn:
                self._has_connected = True
                try:
                    deadline.watch(conn.connection.driver_connection)
                    if self._borrowed:
                        conn.execution_options(isolation_level="AUTOCOMMIT")
                    with self.guarded(conn), session.transaction(conn) if atomic else nullcontext():
                        return self._checked(conn, operation) if needs_schema else operation(conn)
                except Exception as error:
                    if faults.is_disconnect(error) and not conn.invalidated:
                        conn.invalidate()
                    raise

        if patience is None:
            patience = _PATIENCE if self._has_connected else _PATIENCE_AT_FIRST
        return faults.with_retries(engine, patience, attempt, tried=tried)

    def try_directly(self, statement: Compiled, given: Mapping[str, object]) -> bool | None:
        """One quick try at a statement that is safe to repeat. False if it may have gone through, None if it has not.

        After a failure, `run` is the way to learn what is wrong, or to wait it out.
        """
        if self._borrowed or self.settings.pgbouncer or not self._schema_is_checked:
            return None
        deadline = Deadline(self.settings.database_timeout)
        token = _connecting.set(deadline)  # The pool may have to replace the connection that it lends.
        try:
            with deadline:
                return direct.execute(self._pool(), statement, given, deadline)
        except Exception as error:
            return None if faults.sqlstate(error) and not faults.is_disconnect(error) else False
        finally:
            _connecting.reset(token)

    def run_on(self, conn: sa.Connection, operation: Callable[[sa.Connection], T]) -> T:
        """On the given connection, whose transaction, timeouts and retries are its owner's."""
        with self.guarded(conn):
            return self._checked(conn, operation)

    def guarded(self, conn: sa.Connection) -> AbstractContextManager[None]:
        """Goes around every statement of ours on a caller's connection, BEGIN and COMMIT included."""
        return poolers.guarded(conn, assumed=self.settings.pgbouncer)

    def _checked(self, conn: sa.Connection, operation: Callable[[sa.Connection], T]) -> T:
        try:
            if not self._schema_is_checked:
                version.require_usable(conn, self.tables)
                self._schema_is_checked = True
            return operation(conn)
        except sa.exc.DBAPIError as error:
            state = faults.sqlstate(error)
            if state in _NO_SUCH_TABLE:
                self._schema_is_checked = False
                raise version.missing(self.tables) from None
            if state == "42501":
                raise SchemaError(f"this role lacks a privilege: {faults.describe(error)}") from None
            error.hide_parameters = True  # They hold payloads.
            raise

    def keep_off_callers_pool(self) -> None:
        self._engine_is_taken = True

    def sleep(self, seconds: float) -> None:
        engines.sleep(self.asynchronous, seconds)

    def close(self) -> None:
        engine = self._pools.get(self._place())
        if engine is not None and not (self._borrowed and engine is self.engine):
            engine.dispose()

    def _place(self) -> tuple[int, asyncio.AbstractEventLoop | None]:
        return os.getpid(), asyncio.get_running_loop() if self.engine.dialect.is_async else None

    def _pool(self) -> sa.Engine:
        place = self._place()
        engine = self._pools.get(place)
        if engine is None:
            # A parent's pool stays referenced: collecting it could close the parent's connections.
            for pid, loop in list(self._pools):
                if pid == place[0] and loop is not None and loop.is_closed():
                    self._pools.pop((pid, loop), None)
            first = not self._engine_is_taken and place[0] == self._born_in
            self._engine_is_taken = True
            engine = self.engine if first else _with_deadlines(engines.with_own_pool(self.engine))
            engine = self._pools.setdefault(place, engine)
        return engine


def _with_deadlines(engine: sa.Engine) -> sa.Engine:
    """A full pooler accepts a connection at once, and then holds the statements that set it up."""
    if _watch not in engine.pool.dispatch.connect:
        sa.event.listen(engine.pool, "connect", _watch, insert=True)
    return engine


def _watch(adapted: Any, _: object) -> None:
    if deadline := _connecting.get():
        deadline.watch(getattr(adapted, "driver_connection", adapted))


def _connect(engine: sa.Engine, deadline: Deadline) -> sa.Connection:
    token = _connecting.set(deadline)
    try:
        return faults.connect(engine)
    finally:
        _connecting.reset(token)
