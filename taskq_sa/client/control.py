"""Operations that change jobs and workers from outside, written once as blocking code."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.orm import Session

from taskq_sa import _checks
from taskq_sa._core import control, filters, hints, reads, session, workers
from taskq_sa._core.sql import Expression
from taskq_sa._core.tables import Tables
from taskq_sa.client.database import Database
from taskq_sa.client.hints import Hints
from taskq_sa.client.transactions import connection_of
from taskq_sa.errors import InvalidArgument

T = TypeVar("T")
Action = Callable[[sa.Connection, Tables, Sequence[Expression]], control.Changed]

_HINTS: dict[Action, str] = {control.cancel: hints.CONTROL, control.retry: hints.ALL_QUEUES}


class Control:
    def __init__(self, db: Database, hints: Hints) -> None:
        self._db, self._tables, self._hints = db, db.tables, hints

    def change_one(self, action: Action, job_id: object, tx: sa.Connection | Session | None) -> bool:
        checked = _checks.uuid("job_id", job_id)

        def change(conn: sa.Connection) -> bool:
            changed = action(conn, self._tables, [control.by_id(self._tables, checked)]).jobs
            if not changed:
                reads.result(conn, self._tables, checked)  # Raises if there is no such job.
            return bool(changed)

        return self.atomically(tx, change, _HINTS[action])

    def why_not(self, verb: str, job_id: UUID) -> str:
        """After a cancel or a retry that changed nothing."""
        t = self._tables
        job = self._db.run(lambda conn: reads.get(conn, t, job_id))
        if not self._count(control.by_id(t, job_id)):
            return "it is archived"
        if verb == "retry" and self._count(control.by_id(t, job_id), control.can_retry(t)):
            return "another job holds its unique key"
        if job.status == ("running" if verb == "cancel" else "abandoned"):
            return "it was already asked to stop" if verb == "cancel" else "its code is still running"
        return f"its status is {job.status}"

    def count_changeable(self, action: Action, given: Mapping[str, Any]) -> int:
        can_change = control.can_cancel if action is control.cancel else control.can_retry
        return self._count(*self._some(given), can_change(self._tables))

    def _count(self, *conditions: Expression) -> int:
        return self._db.run(lambda conn: reads.count(conn, self._tables, conditions))

    def _some(self, given: Mapping[str, Any]) -> list[Expression]:
        if conditions := filters.conditions(self._tables, given):
            return conditions
        raise InvalidArgument("give at least one filter, such as a status or an actor")

    def change_all(
        self,
        action: Action,
        given: Mapping[str, Any],
        tx: sa.Connection | Session | None,
        after_batch: Callable[[int], None] = lambda _: None,
    ) -> int:
        """In batches, each a transaction of its own unless `tx` is given. Jobs made meanwhile are left alone."""
        t, conditions = self._tables, self._some(given)
        newest = self.atomically(tx, lambda conn: control.up_to_newest(conn, t), None)
        total, rest = 0, [newest]
        while True:
            changed = self.atomically(tx, lambda conn: action(conn, t, [*conditions, *rest]), _HINTS[action])  # noqa: B023
            if changed.last_id is None:
                return total
            after_batch(changed.jobs)
            total, rest = total + changed.jobs, [newest, control.after(t, changed.last_id)]

    def ask_to_drain(self, ids: Iterable[object], queues: Iterable[str], labels: Iterable[str]) -> list[UUID]:
        checked = [_checks.uuid("a worker's id", each) for each in ids]
        names = _checks.names("queue", list(queues)), _checks.names("label", list(labels))
        return self.atomically(
            None, lambda conn: workers.ask_to_drain(conn, self._tables, checked, *names), hints.CONTROL
        )

    def draining(self, ids: list[UUID]) -> list[workers.Draining]:
        return self._db.run(lambda conn: workers.draining(conn, self._tables, ids))

    def atomically(
        self, tx: sa.Connection | Session | None, operation: Callable[[sa.Connection], T], hint: str | None
    ) -> T:
        if tx is None:
            result = self._db.run(operation, atomic=True)
            self._hints.send([hint] if hint is not None and result else [])
            return result
        conn = connection_of(tx, self._db)
        with self._db.guarded(conn), session.transaction(conn) if session.is_autocommit(conn) else nullcontext():
            result = self._db.run_on(conn, operation)
        self._hints.send_at_commit(conn, [hint] if hint is not None and result else [])
        return result
