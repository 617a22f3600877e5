"""What both clients do, written once as blocking code."""

import json
import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.orm import Session

from taskq_sa import _checks
from taskq_sa._codec.storable import Unstorable, refuse_oversize
from taskq_sa._core import enqueue, filters, reads, session
from taskq_sa._core.hints import ALL_QUEUES
from taskq_sa._db import faults
from taskq_sa._log import log_sparingly
from taskq_sa._policy.ids import new_ids
from taskq_sa._policy.options import Options, merged
from taskq_sa.actors import Actor, AnyActor, Call, job_options
from taskq_sa.client.control import Control
from taskq_sa.client.database import Database
from taskq_sa.client.hints import Hints
from taskq_sa.client.transactions import connection_of
from taskq_sa.context import running
from taskq_sa.errors import InvalidArgument, JobFailed, PayloadValidationError, ResultValidationError
from taskq_sa.models import TERMINAL, Attempt, Job

JobId = UUID | str
Enqueued = tuple[str, bool, AnyActor | None]  # The job's id, whether it is new, and the actor that types its result.

_UNIQUE_VIOLATION = "23505"


class Operations:
    def __init__(self, db: Database) -> None:
        self.db, self._tables = db, db.tables
        self.hints = Hints(db.engine, db.tables)
        self.control = Control(db, self.hints)

    def migrate(self) -> list[str]:
        from taskq_sa.client import migrator  # Alembic is slow to import, and only this needs it.

        return migrator.upgrade(self.db)

    def close(self) -> None:
        sender, give_up = self.hints.close(), time.monotonic() + 1
        while sender and sender.is_alive() and time.monotonic() < give_up:
            self.db.sleep(0.002)
        self.db.close()

    def enqueue(
        self, calls: list[Call[Any]], tx: sa.Connection | Session | None, given: Mapping[str, object]
    ) -> list[Enqueued]:
        ids = new_ids(len(calls))
        rows, queues = self._rows(calls, ids, job_options(given))
        documents = list(enqueue.documents(rows))
        if tx is not None and documents:
            conn = connection_of(tx, self.db)
            self.db.run_on(conn, lambda conn: self._insert(conn, documents))
            self.hints.send_at_commit(conn, queues)
        elif documents:
            self._insert_alone(documents)
            self.hints.send(queues)
        return [(job_id, True, call._declared) for job_id, call in zip(ids, calls, strict=True)]

    def get(self, job_id: JobId) -> Job:
        checked = _checks.uuid("job_id", job_id)
        return self.db.run(lambda conn: reads.get(conn, self._tables, checked))

    def attempts(self, job_id: JobId) -> list[Attempt]:
        checked = _checks.uuid("job_id", job_id)
        return self.db.run(lambda conn: reads.attempts(conn, self._tables, checked))

    def jobs(self, given: Mapping[str, Any], before: JobId | None, limit: int) -> list[Job]:
        conditions = filters.conditions(self._tables, given)
        limit = _checks.whole("limit", limit, 0, 1_000_000)
        after_id = None if before is None else _checks.uuid("before", before)
        return self.db.run(lambda conn: reads.jobs(conn, self._tables, conditions, after_id, limit))

    def count(self, given: Mapping[str, Any]) -> int:
        conditions = filters.conditions(self._tables, given)
        return self.db.run(lambda conn: reads.count(conn, self._tables, conditions))

    def result(self, job_id: UUID, actor: AnyActor | None, timeout: _checks.Duration | None) -> Any:
        patience = float("inf") if timeout is None else _checks.seconds("timeout", timeout)
        began, waiter = time.monotonic(), running.get(None)
        while True:
            status, text = self._status(job_id, patience - (time.monotonic() - began))
            if status == "succeeded":
                return _decode_result(text, actor)
            if status in TERMINAL and (job := self.get(job_id)).status == status:
                raise JobFailed(job)
            waited = time.monotonic() - began
            if waited >= patience:
                raise TimeoutError(f"job {job_id} is still {status} after {patience:g} s")
            if waiter:
                message = f"{waiter.actor} waits for another job's result, which deadlocks once all slots do the same"
                log_sparingly(logging.WARNING, "job.waits_for_job", message)
                waiter.checkpoint()
            self.db.sleep(min(max(waited / 10, 0.005), 0.5, patience - waited))

    def _status(self, job_id: UUID, seconds_left: float) -> tuple[str, str]:
        """A database that is silent must not keep the caller far past its own timeout."""
        timeout = min(max(seconds_left, 1.0), self.db.settings.database_timeout)
        patience = None if seconds_left == float("inf") else seconds_left
        return self.db.run(lambda conn: reads.result(conn, self._tables, job_id), timeout=timeout, patience=patience)

    def _rows(self, calls: list[Call[Any]], ids: list[str], given: Options) -> tuple[list[str], set[str]]:
        limit = self.db.settings.max_payload_size
        shared: dict[object, str] = {}
        rows, queues = [], set()
        for job_id, call in zip(ids, calls, strict=True):
            if not isinstance(call, Call):
                advice = f"; write {call.name}.job(...)" if isinstance(call, Actor) else ", as actor.job(...) returns"
                raise InvalidArgument(f"only a Call can be enqueued, not {type(call).__name__}{advice}")
            kind = call if call._options else call._declared or call.actor
            try:
                if kind not in shared:
                    options = merged(given, call._options)
                    declared = call._declared._options if call._declared else None
                    shared[kind] = enqueue.shared_fields(call.actor, declared, options)
                    queues.add(options.get("queue", declared["queue"]) if declared else ALL_QUEUES)
                    if "metadata" in options:
                        refuse_oversize("metadata", json.dumps(options["metadata"], ensure_ascii=False), limit)
                refuse_oversize("payload", call._json, limit)
            except Unstorable as error:
                raise PayloadValidationError(f"{call.actor}: {error}") from None
            rows.append(enqueue.row(job_id, call._json, shared[kind]))
        return rows, queues

    def _insert(self, conn: sa.Connection, documents: list[str]) -> None:
        whole: AbstractContextManager[object] = nullcontext()
        if len(documents) > 1:
            whole = session.transaction(conn) if session.is_autocommit(conn) else conn.begin_nested()
        with whole:
            for document in documents:
                enqueue.insert(conn, self._tables, document)

    def _insert_alone(self, documents: list[str]) -> None:
        tries = 0

        def insert(conn: sa.Connection) -> None:
            nonlocal tries
            tries += 1
            try:
                self._insert(conn, documents)
            except sa.exc.DBAPIError as error:
                # The ids are ours, so if they exist, an earlier try committed and only its reply was lost.
                if tries == 1 or faults.sqlstate(error) != _UNIQUE_VIOLATION:
                    raise

        self.db.run(insert, timeout=self.db.settings.database_timeout + len(documents) - 1)


def listed(calls: Iterable[Call[Any]]) -> list[Call[Any]]:
    if not isinstance(calls, Iterable):
        raise InvalidArgument(f"calls must be a list or another iterable of Calls, not {type(calls).__name__}")
    return list(calls)


def _decode_result(text: str, actor: AnyActor | None) -> Any:
    try:
        return actor._codecs[1].decode(text) if actor else json.loads(text)
    except Unstorable as error:
        raise ResultValidationError(f"the stored result no longer fits its actor: {error}") from None
